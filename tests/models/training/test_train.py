"""The training tasks, `models.train` and the checkpoints that it writes."""

import pickle
import shutil
import socket
from dataclasses import replace
from itertools import islice, repeat

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from handwriting.datasets.splits import load_split
from handwriting.image.ops import resize_to_height
from handwriting.pen.fonts import list_font_files
from handwriting.utils.errors import UserError
from handwriting.utils.locking import lock_directory
from models.checkpoint import RESUME_FILE, get_bundled_checkpoint
from models.generator_model import ReferenceLine, TextRequest
from models.optimization import TrainingLimits
from models.recognizer.ctc import CtcRecognizer
from models.registry import load_metadata
from models.train import train
from models.training import run as training_run
from models.training.run import TrainingRunConfig, build_task, compute_run_id, run_training
from models.training.trainer import Trainer, create_accelerator
from models.vae.model import BASE_VAE, Vae
from tests.torch_utils import build_segment_model, build_task_config
from tests.utils import run_module, write_labeled_dataset


def build_run_config(output_directory, task_config, **optimization_overrides):
    return TrainingRunConfig(
        model_name="emuru-vae",
        task_config=task_config,
        output_directory=output_directory,
        limits=TrainingLimits(steps=2),
        optimization_overrides=optimization_overrides,
        device="cpu",
        save_seconds=1e-9,
    )


def interrupt_after_first_checkpoint(monkeypatch, start_training):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(training_run, "_update_curves", interrupt)
        start_training()


@pytest.mark.integration
@pytest.mark.parametrize("name", ["reader", "recognizer", "gauge", "emuru-vae", "emuru", "constant"])
def test_task_lowers_the_loss_and_has_gradients_for_all_parameters(name):
    torch.manual_seed(0)
    task, rng, reports = build_task(name, build_task_config()), np.random.default_rng(0), []
    model = task.model
    batch = task.sample_batch(2, rng) if task.sample_batch else task.collate(list(islice(task.sample_examples(rng), 2)))
    initial_losses = model.compute_losses(batch)
    # A higher learning rate compensates for the warmup, so that few steps suffice.
    config = replace(task.optimization_config, learning_rate=5 * task.optimization_config.learning_rate)
    trainer = Trainer(model, config, TrainingLimits(steps=12), create_accelerator(torch.device("cpu")))
    trainer.fit(lambda _: repeat(batch), reports.append, report_seconds=0, report_steps=1)
    assert sum(reports[-1].metrics[term] for term in initial_losses) < 0.95 * sum(initial_losses.values())
    sum(model.train().compute_losses(batch).values()).backward()
    assert not [
        key for key, parameter in model.named_parameters() if parameter.requires_grad and parameter.grad is None
    ]


@pytest.fixture(scope="module", params=["reader", "recognizer", "emuru", "constant"])
def fine_tuned(request, tmp_path_factory):
    """The model name, the dataset directory, the output directory, and the metadata before and after fine-tuning."""
    name, directory = request.param, tmp_path_factory.mktemp("fine_tuning")
    texts = ["Nguyễn hôm nay trời đẹp", "på åsen i dag er det ẑol", "ngày 25/7 năm 1984"]
    dataset = write_labeled_dataset(directory / "lines", 10, writers=0 if name == "constant" else 5, texts=texts)
    output_directory = directory / "out"
    train(f"{name} --init bundled --data {dataset} --steps 2 --batch-size 1 --out {output_directory}".split())
    model_type = "reader" if name == "recognizer" else name
    before, after = (load_metadata(path, model_type) for path in (get_bundled_checkpoint(name), output_directory))
    return name, dataset, output_directory, before, after


@pytest.mark.integration
def test_fine_tuning_records_its_steps_and_only_the_training_split(fine_tuned):
    _, dataset, _, before, after = fine_tuned
    assert after.training.steps == before.training.steps + 2
    new_images = set(after.training.real_images) - set(before.training.real_images)
    assert new_images == {line.digest for line in load_split(dataset, None).train}


@pytest.mark.integration
def test_fine_tuning_extends_the_alphabet(fine_tuned):
    name, _, _, before, after = fine_tuned
    key, new_character = ("symbols", "\u030a") if name == "reader" else ("alphabet", "ẑ")
    assert new_character in set(after.config[key]) - set(before.config[key])


@pytest.mark.integration
def test_fine_tuning_writes_curves_and_samples(fine_tuned):
    name, _, output_directory, *_ = fine_tuned
    assert (output_directory / "curves.png").exists()
    assert (output_directory / "samples.png").exists() == (name in ("emuru", "constant"))


def test_extended_alphabet_does_not_change_emurus_text_encoding(pen):
    emuru = build_segment_model("emuru")
    extended = emuru.copy_with_config(alphabet=emuru.config.alphabet + "^ǖ").eval()
    line = ReferenceLine(
        resize_to_height(pen.render_line("Trần", 0).ink_mask, 64), "Trần", np.array([20.0, 35, 50, 70])
    )

    def encode_text(model):
        request = TextRequest("Trần", model.encode_references([line])[0], np.random.default_rng(0))
        return model.start_decoding([request], 1).state

    with torch.inference_mode():
        torch.testing.assert_close(encode_text(emuru), encode_text(extended))


@pytest.mark.integration
def test_checkpoint_contains_the_moving_average(tmp_path, monkeypatch):
    config = build_run_config(tmp_path, build_task_config(), batch_size=1, learning_rate=1, ema_decay=0.9)
    config = replace(config, limits=TrainingLimits(steps=3))
    # The average equals the weights after the first step, so stop after the second.
    fit = Trainer.fit
    monkeypatch.setattr(Trainer, "fit", lambda *arguments, **_: fit(*arguments, report_seconds=1000, report_steps=2))
    interrupt_after_first_checkpoint(monkeypatch, lambda: run_training(config))
    state = load_file(tmp_path / RESUME_FILE)
    name, stored = next(Vae.load(tmp_path).named_parameters())
    assert torch.equal(stored.half(), state["average.0"].half())
    assert not torch.equal(stored.half(), state[f"model.{name}"].half())


@pytest.mark.integration
def test_train_resumes_an_interrupted_run_to_the_same_weights(tmp_path, monkeypatch):
    def train_into(name, seed=0):
        options = "--steps 2 --batch-size 1 --accumulation 2 --synthetic-lines 24 --save-seconds 1e-9"
        train(f"emuru {options} --seed {seed} --out {tmp_path / name}".split())

    monkeypatch.setattr("models.training.generator_setup.render_samples", lambda *_: [])  # slow, and tested above
    train_into("uninterrupted")
    interrupt_after_first_checkpoint(monkeypatch, lambda: train_into("resumed"))
    assert load_metadata(tmp_path / "resumed", "emuru").training.steps == 1
    with pytest.raises(UserError, match="already contains a checkpoint"):
        train_into("resumed", seed=1)
    train_into("resumed")
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("uninterrupted", "resumed")}) == 1
    assert not (tmp_path / "resumed" / RESUME_FILE).exists()


def test_run_id_depends_on_file_contents_but_not_on_paths(tmp_path):
    def compute_id(name, text="one line", font_index=0, checkpoint="emuru-vae"):
        directory, config = tmp_path / name, build_task_config()
        shutil.copytree(get_bundled_checkpoint(checkpoint), directory)
        (directory / "lines.txt").write_text(text)
        shutil.copy(list_font_files([])[font_index], directory / "font.ttf")
        texts = [config.texts[0].model_copy(update={"files": (directory / "lines.txt",)})]
        pen = config.pen.model_copy(update={"fonts": (directory,)})
        return compute_run_id(
            build_run_config(directory, replace(config, texts=texts, pen=pen, init_checkpoint=directory))
        )

    expected = compute_id("original")
    assert compute_id("moved") == expected
    assert compute_id("text", text="another line") != expected
    assert compute_id("font", font_index=1) != expected
    assert compute_id("weights", checkpoint="reader") != expected


@pytest.mark.integration
def test_train_averages_gradients_across_processes(tmp_path):
    arguments = ["emuru-vae", "--batch-size", "2", "--steps", "2", "--device", "cpu", "--out"]
    train([*arguments, str(tmp_path / "single")])  # first, so that the other processes find the lines cached
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = ["--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", port, "-m", "models.train"]
    result = run_module("torch.distributed.run", *launcher, *arguments, tmp_path / "distributed")
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("The checkpoint is in") == 1
    # Rank 0 has the same batches as the single process, so any difference comes from rank 1.
    single, distributed = (Vae.load(tmp_path / name).network.encoder[0].weight for name in ("single", "distributed"))
    assert 0 < (distributed - single).abs().max() < 0.01


def test_train_does_not_overwrite_a_checkpoint(tmp_path):
    checkpoint = shutil.copytree(get_bundled_checkpoint("emuru-vae"), tmp_path / "vae")
    with pytest.raises(UserError, match="already contains a checkpoint"):
        train(f"emuru-vae --steps 1 --init {checkpoint} --out {checkpoint}".split())


def test_train_does_not_overwrite_a_users_file(tmp_path):
    (tmp_path / "curves.csv").write_text("user data")
    with pytest.raises(UserError, match=r"curves.csv: training would overwrite"):
        train(f"recognizer --steps 1 --out {tmp_path}".split())
    assert (tmp_path / "curves.csv").read_text() == "user data"


def test_train_rejects_a_locked_output_directory(tmp_path):
    with lock_directory(tmp_path), pytest.raises(UserError, match="another run is writing"):
        train(f"emuru-vae --steps 1 --out {tmp_path}".split())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--set augmnt.blur=0", "unknown key 'augmnt'"),
        ("--shares 1 2", "2 values for the 0 datasets"),
        ("--real-share 1", "below 1"),
    ],
)
def test_train_rejects_invalid_options(tmp_path, arguments, message):
    with pytest.raises(UserError, match=message):
        train(f"recognizer --steps 1 --out {tmp_path} {arguments}".split())


def test_quantized_checkpoint_has_half_the_size_and_close_weights(tmp_path):
    torch.manual_seed(0)
    vae, sizes = Vae.from_config(BASE_VAE), []
    for quantize in (False, True):
        vae.save(tmp_path, quantize=quantize)
        sizes.append((tmp_path / "model.safetensors").stat().st_size)
    assert sizes[1] < 0.55 * sizes[0]
    for expected, actual in zip(vae.parameters(), Vae.load(tmp_path).parameters(), strict=True):
        assert (expected - actual).abs().max() <= expected.abs().max() / 250


def test_load_rejects_a_checkpoint_of_another_model_type():
    with pytest.raises(UserError, match="weights for reader, not emuru-vae"):
        Vae.load(get_bundled_checkpoint("recognizer"))


def test_load_does_not_unpickle_weights(tmp_path):
    class Payload:
        def __reduce__(self):
            return (tmp_path / "executed").touch, ()

    checkpoint = shutil.copytree(get_bundled_checkpoint("recognizer"), tmp_path / "recognizer")
    (checkpoint / "model.safetensors").write_bytes(pickle.dumps(Payload()))
    with pytest.raises(UserError, match="cannot be loaded"):
        CtcRecognizer.load(checkpoint)
    assert not (tmp_path / "executed").exists()
