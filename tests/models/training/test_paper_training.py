"""Every stage of the Emuru paper's training, with its VAE and auxiliary models and a small T5."""

import csv
from dataclasses import replace

import numpy as np
import pytest
import torch

from handwriting.image.ops import find_ink_span
from models.batching import stack_ink
from models.data.font_lines import FontLineConfig
from models.emuru.config import PRESETS
from models.emuru.paper import PaperEmuru
from models.registry import load_metadata
from models.train import train
from models.training.run import build_task
from tests.torch_utils import build_task_config
from tests.utils import write_labeled_dataset

pytestmark = pytest.mark.integration

COMPONENTS = ("emuru-htr", "emuru-writer", "emuru-vae")


@pytest.fixture(scope="module", autouse=True)
def _reduce_training_data():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("models.training.task._VOCABULARY_LINE_COUNT", 200)
        patch.setattr("models.vae.auxiliary._FONT_LINE_CONFIG", FontLineConfig((1, 2), 192, 0.5))
        yield


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("paper")
    config, optimization_config = PRESETS["paper"]
    sizes = {"width": 64, "feed_forward": 64, "heads": 2, "head_width": 16, "encoder_layers": 1, "decoder_layers": 1}
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(PRESETS, "paper", (config.model_copy(update=sizes), optimization_config))
        train(f"emuru --preset paper --steps 2 --batch-size 1 --out {output_directory}".split())
    return output_directory


def read_loss_names(directory):
    return next(csv.reader((directory / "curves.csv").read_text().splitlines()))[2:]


def sample_example(task):
    return next(task.sample_examples(np.random.default_rng(0)))


def find_parameters_with_gradients(model, loss):
    parameters = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    gradients = torch.autograd.grad(loss, list(parameters.values()), retain_graph=True, allow_unused=True)
    return {name for name, gradient in zip(parameters, gradients, strict=True) if gradient is not None}


def test_train_runs_every_stage_of_the_paper_preset(checkpoint):
    expected_losses = [["text"], ["writer"], ["reconstruction", "kl", "text", "writer"]]
    assert [read_loss_names(checkpoint / name) for name in COMPONENTS] == expected_losses
    assert all(load_metadata(checkpoint / name, name).training.steps == 2 for name in COMPONENTS)
    assert read_loss_names(checkpoint) == ["regression"]


def test_long_lines_stage_accepts_real_lines_and_disables_input_noise(checkpoint, tmp_path):
    dataset, output_directory = write_labeled_dataset(tmp_path / "lines", 5), tmp_path / "out"
    options = f"--long-lines --data {dataset} --no-holdout --steps 1 --batch-size 1"
    train(f"emuru --init {checkpoint} {options} --out {output_directory}".split())
    before, after = (load_metadata(directory, "emuru") for directory in (checkpoint, output_directory))
    assert (before.config["input_noise"], after.config["input_noise"]) == (0.1, 0)
    assert len(after.training.real_images) == 5


def test_long_lines_stage_samples_wide_lines(checkpoint):
    task = build_task("emuru", build_task_config("paper", init_checkpoint=checkpoint, long_lines=True))
    assert sample_example(task)[0].shape == (64, 2048, 3)


def test_vae_losses_train_only_the_vae(checkpoint):
    components = {name: checkpoint / name for name in COMPONENTS}
    task = build_task("emuru-vae", build_task_config("paper", component_checkpoints=components))
    line = sample_example(task)
    model, cropped = task.model.train(), replace(line, ink_mask=line.ink_mask[:, :128], image=line.image[:, :128])
    losses = model.compute_losses(task.collate([cropped]))
    vae_parameters = {name for name, _ in model.named_parameters() if name.startswith("vae.")}
    for name in ("reconstruction", "text", "writer"):
        assert find_parameters_with_gradients(model, losses[name]) == vae_parameters
    encoder_parameters = {name for name in vae_parameters if ".encoder." in name or ".quant_conv." in name}
    assert find_parameters_with_gradients(model, losses["kl"]) == encoder_parameters
    assert model.vae.training
    assert not model.recognizer.training


@pytest.mark.parametrize("name", ["emuru-htr", "emuru-writer", "emuru"])
def test_single_loss_trains_all_parameters_except_the_vae(checkpoint, name):
    task = build_task(
        name, build_task_config("paper", init_checkpoint=checkpoint if name == "emuru" else checkpoint / name)
    )
    assert name != "emuru" or not task.model.train().vae.training
    [loss] = task.model.compute_losses(task.collate([sample_example(task)])).values()
    expected = {key for key, _ in task.model.named_parameters() if not key.startswith("vae.")}
    assert find_parameters_with_gradients(task.model, loss) == expected


def test_segment_losses_train_their_head_and_the_transformer():
    task = build_task("emuru", build_task_config())
    losses = task.model.compute_losses(task.sample_batch(2, np.random.default_rng(0)))
    modules = {
        name: {key.split(".")[1] for key in find_parameters_with_gradients(task.model, loss)}
        for name, loss in losses.items()
    }
    shared = {"T5", "sos", "vae_to_t5", "in_target", "writer_encoder", "from_writer"}
    assert modules == {
        "regression": shared | {"t5_to_vae"},
        "flow": shared | {"flow_head"},
        "end": shared | {"t5_to_end"},
        "alignment": shared,
        "writer contrast": {"writer_encoder"},
    }


def test_padding_token_matches_blank_columns_of_the_new_vae(checkpoint):
    model = PaperEmuru.load(checkpoint)
    line = (
        build_task_config()
        .build_font_line_sampler(FontLineConfig((2, 2), 768, 1))
        .sample_line(np.random.default_rng(5))
    )
    [(columns, _)] = model.encode_posteriors(list(stack_ink([255 - line.image], 1)))
    is_blank, end = model.blank_classifier(columns).float(), find_ink_span(line.ink_mask, axis=1, threshold=1)[1] // 8
    assert is_blank[end + 2 :].mean() > is_blank[:end].mean() + 0.5
