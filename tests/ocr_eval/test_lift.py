"""The lift command and the pipeline's evaluation step, with real training."""

import io
import re
import shutil
import signal
import subprocess
from contextlib import contextmanager, redirect_stdout
from types import SimpleNamespace

import pytest
from PIL import Image

from handwriting.datasets.loading import load_labeled_lines
from handwriting.datasets.synthetic import list_synthetic_sets
from handwriting.utils.cli import run_command
from handwriting.utils.errors import UserError
from models.read import read
from models.recognizer.ctc import CtcRecognizer
from ocr_eval import parallel
from ocr_eval.arms import Arm, ArmDirectory
from ocr_eval.config import ArmTrainingConfig
from ocr_eval.lift import lift
from ocr_eval.results import load_lift_result
from ocr_eval.training import train_arm
from tests.utils import ROOT, build_command, generate_in_process, restore_sigint_handler, write_labeled_dataset

pytestmark = pytest.mark.integration

WORDS = ["ba", "hổ"]


@contextmanager
def train_in_process():
    """Replace the worker processes, which each take seconds to import torch."""

    def run_jobs(jobs, config, *_):
        for directory, arm in jobs.items():
            train_arm(arm, config, directory, "cpu", lambda *_: None)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parallel, "_run_jobs", run_jobs)
        yield


def run_lift(*arguments):
    """Run the command in this process and return its stdout."""
    with train_in_process(), redirect_stdout(io.StringIO()) as stdout:
        lift([*map(str, arguments), "--device", "cpu"])
    return stdout.getvalue()


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Shards and test lines of two words, and real training lines of only the first."""
    directory = tmp_path_factory.mktemp("two-words")
    (text_path := directory / "text.txt").write_text("\n".join(WORDS), encoding="utf-8")
    return SimpleNamespace(
        shards=generate_in_process(directory / "shards", "--text", text_path, "--count", 100),
        train=write_labeled_dataset(directory / "train", 12, first_seed=1000, texts=WORDS[:1]),
        test=write_labeled_dataset(directory / "test", 20, first_seed=2000, texts=WORDS),
    )


@pytest.fixture(scope="module")
def experiment(data, tmp_path_factory):
    directory = tmp_path_factory.mktemp("lift")
    arguments = ["--shards", data.shards, "--real", data.train, "--real-test", data.test, "--out", directory]
    arguments += [
        "--reader",
        "small",
        "--steps",
        110,
        "--batch-size",
        4,
        "--schedules",
        "0.9:0.7",
        "--fine-tuning-steps",
        0,
    ]
    return SimpleNamespace(directory=directory, arguments=arguments, stdout=run_lift(*arguments))


def test_lift_measures_gain_from_word_missing_in_real_lines(experiment):
    cer = {arm.name: arm.rates["cer"].value for arm in load_lift_result(experiment.directory / "lift.json").arms}
    assert cer["real only"] >= 45
    assert max(cer["synthetic only"], cer["both"]) <= 25


def test_lift_recommends_mixing_after_gain(experiment):
    assert "Mix your 12 lines with shards" in experiment.stdout


def test_lift_saves_checkpoint_that_transcribes_new_images(experiment, tmp_path, capsys):
    lines = load_labeled_lines(write_labeled_dataset(tmp_path, 10, first_seed=3000, texts=WORDS))
    capsys.readouterr()
    read(["--checkpoint", str(experiment.directory / "reader"), str(tmp_path)])
    predictions = dict(row.split("\t") for row in capsys.readouterr().out.splitlines())
    assert sum(predictions[str(tmp_path / line.name)] == line.text for line in lines) >= 7


def test_lift_reuses_trained_arms(experiment):
    modification_times = {path: path.stat().st_mtime_ns for path in experiment.directory.glob("arms/*/reader/*")}
    assert modification_times
    run_lift(*experiment.arguments)
    assert {path: path.stat().st_mtime_ns for path in modification_times} == modification_times


def test_lift_rejects_shards_as_test_set(data, tmp_path):
    with pytest.raises(UserError, match="also occurs in the shards"):
        run_lift("--shards", data.shards, "--real-test", data.shards, "--out", tmp_path)


def test_lift_saves_training_state_on_sigint(data, tmp_path):
    arguments = ["--shards", data.shards, "--real-test", data.test, "--reader", "small", "--batch-size", 1]
    process = subprocess.Popen(
        build_command("ocr_eval.lift", *arguments, "--out", tmp_path),
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=restore_sigint_handler,
    )
    assert any(b"Estimated time" in line for line in process.stdout)
    process.send_signal(signal.SIGINT)
    assert b"Traceback" not in process.communicate()[1]
    assert process.returncode == 130
    assert list(tmp_path.glob("arms/*/unfinished.safetensors"))


def test_train_arm_resumes_with_identical_weights(data, tmp_path):
    def interrupt_at_step_9(step, _seconds_per_step):
        if step == 9:
            raise KeyboardInterrupt

    config, resumed_steps = ArmTrainingConfig(reader="standard", steps=10, batch_size=2), []
    [synthetic] = list_synthetic_sets(data.shards, "shards", config.example_count)
    arm = Arm(load_labeled_lines(data.train), synthetic, schedule=(0.9, 0.3))
    resumed, uninterrupted = ArmDirectory(tmp_path / "resumed"), ArmDirectory(tmp_path / "uninterrupted")
    with pytest.raises(KeyboardInterrupt):
        train_arm(arm, config, resumed, "cpu", interrupt_at_step_9)
    train_arm(arm, config, resumed, "cpu", lambda step, _: resumed_steps.append(step))
    train_arm(arm, config, uninterrupted, "cpu", lambda *_: None)
    assert min(resumed_steps) > 9
    assert resumed.load_best_result().step == 10
    assert (
        len({(directory.checkpoint / "model.safetensors").read_bytes() for directory in (resumed, uninterrupted)}) == 1
    )


@pytest.fixture(scope="module")
def self_trained(data, tmp_path_factory):
    """An experiment whose unlabeled images include the test images and a recompressed copy of one."""
    directory = tmp_path_factory.mktemp("self-trained")
    unlabeled = write_labeled_dataset(directory / "unlabeled", 8, first_seed=4000, texts=WORDS)
    (unlabeled / "labels.tsv").unlink()
    shutil.copytree(data.test, unlabeled / "copies", ignore=shutil.ignore_patterns("*.tsv"))
    Image.open(data.test / "0.png").save(unlabeled / "recompressed.jpg", quality=80)
    arguments = ["--shards", data.shards, "--real", data.train, "--real-test", data.test, "--unlabeled", unlabeled]
    arguments += ["--reader", "small", "--steps", 2, "--fine-tuning-steps", 16, "--batch-size", 4]
    stdout = run_lift(*arguments, "--out", directory / "lift")
    arms = {arm.name: arm for arm in load_lift_result(directory / "lift/lift.json").arms}
    return SimpleNamespace(directory=directory / "lift", arms=arms, stdout=stdout)


def test_lift_reports_effect_of_data_apart_from_effect_of_pretraining(self_trained):
    cer = {name: arm.rates["cer"].value for name, arm in self_trained.arms.items()}
    mixed = self_trained.arms["pretrained: both"]
    assert mixed.change["cer"].value == pytest.approx(cer["pretrained: both"] - cer["pretrained: real only"])
    assert mixed.total_change["cer"].value == pytest.approx(cer["pretrained: both"] - cer["real only"])
    assert mixed.total_change["cer"].high < -30


def test_lift_saves_pretrained_recognizer_when_it_is_better(self_trained):
    assert "The saved recognizer (pretrained: " in self_trained.stdout
    assert CtcRecognizer.load(self_trained.directory / "reader").config.is_convolutional


def test_lift_excludes_copies_of_test_images_from_unlabeled_images(self_trained):
    assert self_trained.arms["pretrained: both + unlabeled"].unlabeled_lines == 8
    _, *names = (self_trained.directory / "label-next.txt").read_text(encoding="utf-8").splitlines()
    assert sorted(names) == [f"{index}.png" for index in range(8)]


def test_run_with_only_unlabeled_images_saves_recognizer_in_private_directory(data, tmp_path, capsys):
    overrides = ["evaluation.fine_tuning_steps=4", "evaluation.batch_size=2", "adapt.appearance=false"]
    with train_in_process():
        generate_in_process(tmp_path / "run", "--count", 8, "--unlabeled", data.test, "--set", *overrides)
    assert "is not scored" in capsys.readouterr().out
    assert CtcRecognizer.load(tmp_path / "run-private/lift/reader").config.is_convolutional
    assert ".png" in (tmp_path / "run-private/lift/label-next.txt").read_text(encoding="utf-8")


def test_self_training_resumes_with_identical_weights(data, tmp_path):
    def interrupt_at_step_8(step, _seconds_per_step):
        if step == 8:
            raise KeyboardInterrupt

    config = ArmTrainingConfig(batch_size=2)
    [synthetic] = list_synthetic_sets(data.shards, "shards", 24)
    arm = Arm(synthetic=synthetic, fine_tuning_steps=12, unlabeled=load_labeled_lines(data.test))
    resumed, uninterrupted = ArmDirectory(tmp_path / "resumed"), ArmDirectory(tmp_path / "uninterrupted")
    with pytest.raises(KeyboardInterrupt):
        train_arm(arm, config, resumed, "cpu", interrupt_at_step_8)
    for directory in (resumed, uninterrupted):
        train_arm(arm, config, directory, "cpu", lambda *_: None)
    assert len(list(resumed.path.glob("pseudo-labels-*.json"))) == 3
    first, second = (directory.checkpoint / "model.safetensors" for directory in (resumed, uninterrupted))
    assert first.read_bytes() == second.read_bytes()


@pytest.fixture(scope="module")
def evaluated_run(tmp_path_factory):
    """A pipeline run with two seeds, a training image too narrow for its label, and HTML in the test labels."""
    directory = tmp_path_factory.mktemp("evaluated")
    train = write_labeled_dataset(directory / "train", 5, first_seed=50)
    Image.open(train / "0.png").resize((20, 64)).save(train / "0.png")
    test = write_labeled_dataset(directory / "test", 3, texts=["<script>"])
    overrides = ["evaluation.reader=small", "evaluation.steps=2", "evaluation.batch_size=4", "evaluation.seeds=2"]
    arguments = ["--count", 8, "--real", train, "--real-test", test, "--set", *overrides, "adapt.appearance=false"]
    with pytest.MonkeyPatch.context() as patch, redirect_stdout(io.StringIO()) as stdout:
        patch.setattr(parallel, "_MAX_WORKERS", 1)
        assert run_command(lambda _: generate_in_process(directory / "run", *arguments), []) == 0
    lift_directory = directory / "run-private/lift"
    return SimpleNamespace(
        directory=directory / "run",
        train=train,
        stdout=stdout.getvalue(),
        arms=load_lift_result(lift_directory / "lift.json").arms,
        lift_html=(lift_directory / "lift.html").read_text(encoding="utf-8"),
    )


def test_pipeline_evaluation_counts_used_and_skipped_lines(evaluated_run):
    counts = [(arm.name, arm.real_lines, arm.synthetic_lines, arm.too_narrow) for arm in evaluated_run.arms]
    assert counts == [("synthetic only", 0, 8, 0), ("real only", 5, 0, 1), ("both", 5, 8, 1)]


def test_pipeline_evaluation_trains_each_arm_with_each_seed(evaluated_run):
    assert [[run.seed for run in arm.runs] for arm in evaluated_run.arms] == [[0, 1]] * 3


@pytest.mark.parametrize("text", ["real only", "synthetic only", "WER", "Case-folded CER", "CER by seed"])
def test_pipeline_evaluation_shows_table_in_stdout_and_reports(evaluated_run, text):
    assert text in evaluated_run.stdout
    assert text in evaluated_run.lift_html
    assert text in (evaluated_run.directory / "report.html").read_text(encoding="utf-8")


def test_pipeline_evaluation_keeps_test_labels_out_of_run_directory(evaluated_run):
    files = [path for path in evaluated_run.directory.rglob("*") if path.is_file()]
    assert not [path for path in files if re.search(b"script(>|&gt;)", path.read_bytes())]


def test_lift_html_escapes_labels(evaluated_run):
    assert "&lt;script&gt;" in evaluated_run.lift_html
    assert "<script>" not in evaluated_run.lift_html


def test_lift_rejects_test_lines_used_for_adaptation(evaluated_run, tmp_path):
    with pytest.raises(UserError, match="also occurs in the styles, weights or adaptation"):
        run_lift("--shards", evaluated_run.directory, "--real-test", evaluated_run.train, "--out", tmp_path)
