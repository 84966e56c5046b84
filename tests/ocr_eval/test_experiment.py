"""Experiments with fake training, whose recognizers have a known error rate."""

import errno
import json
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from handwriting.datasets.splits import Split, split_lines
from handwriting.datasets.synthetic import SyntheticSet
from handwriting.utils.errors import UserError
from handwriting.utils.locking import lock_directory
from ocr_eval import experiment
from ocr_eval.arms import Arm, ArmPredictions, BestValidationResult
from ocr_eval.config import LiftConfig
from ocr_eval.experiment import plan_folds
from tests.handwriting.synthetic_data import make_line

LINES = [make_line(seed, text="abcdefghij") for seed in range(30)]
TEST_ONLY_SPLIT = Split([], LINES, "given")
ERROR_COUNTS = {"": 9, "worse": 8, "better": 6}  # per line, by the name of the synthetic set


def get_set_name(arm):
    return arm.synthetic.name if arm.synthetic else ""


@dataclass
class FakeArmDirectory:
    arm: Arm
    checkpoint: Path

    def predict(self, lines, _device):
        assert self.arm.real_images.isdisjoint(line.digest for line in lines)
        error_count = ERROR_COUNTS[get_set_name(self.arm)]
        # The worse set has the lower CER on its own validation lines, as a set with little variation does.
        best = BestValidationResult(step=1, validation_cer=10 - error_count, too_narrow=0)
        return ArmPredictions(best, [line.text[error_count:] for line in lines], self.checkpoint)


@pytest.fixture
def measure_lift(tmp_path, monkeypatch):
    def train_arms(arms, *_, **__):
        directories = [FakeArmDirectory(arm, tmp_path / f"arms/{index}/reader") for index, arm in enumerate(arms)]
        for directory in directories:
            directory.checkpoint.mkdir(parents=True, exist_ok=True)
            (directory.checkpoint / "weights").write_text(get_set_name(directory.arm))
        return directories

    monkeypatch.setattr(experiment, "train_arms", train_arms)
    monkeypatch.setattr(experiment, "list_synthetic_sets", lambda _, name, *__, **___: [SyntheticSet(name, name, ())])
    monkeypatch.setattr(experiment, "_load_checked_texts", lambda *_: ["synthetic text"])
    monkeypatch.setattr("ocr_eval.report.plot_curves", lambda _: b"")
    config = LiftConfig(fine_tuning_steps=0)
    return lambda split, *names: experiment.measure_lift(list(map(Path, names)), split, config, tmp_path, "cpu")


@pytest.fixture(scope="module")
def writer_split():
    return split_lines([replace(line, writer=f"w{index % 10}") for index, line in enumerate(LINES)])


def test_plan_folds_tests_only_on_writers_unseen_by_shards_and_training(writer_split):
    seen_line = writer_split.train[0]
    folds = plan_folds(writer_split, {seen_line.digest})
    assert len(folds) == 5
    for fold in folds:
        assert {line.writer for line in fold.test}.isdisjoint(line.writer for line in (seen_line, *fold.train))


def test_plan_folds_adds_no_fold_when_shards_used_all_training_lines(writer_split):
    assert plan_folds(writer_split, {line.digest for line in writer_split.train}) == [writer_split]


def test_measure_lift_omits_intervals_and_recommendation_for_five_lines(measure_lift, tmp_path):
    result = measure_lift(split_lines(LINES[:5]), "better")
    assert result.recommendation.startswith("No recommendation")
    assert [row[4] for row in result.build_table()] == ["CER", "60.0", "90.0", "60.0"]
    assert json.loads((tmp_path / "lift.json").read_bytes())["arms"][2]["change"]["cer"]["high"] is None


def test_measure_lift_cross_validates_small_dataset(measure_lift):
    result = measure_lift(split_lines(LINES), "better")
    assert sorted(result.test_names) == sorted(line.name for line in LINES)
    assert "5 cross-validation folds" in result.split
    assert "CER changed from 90.0% to 60.0%" in result.recommendation


@pytest.mark.parametrize("names", [("worse", "better"), ("better", "worse")])
def test_measure_lift_selects_synthetic_set_on_real_validation_lines(measure_lift, tmp_path, names):
    result = measure_lift(TEST_ONLY_SPLIT, *names)
    assert "trained only on better" in result.recommendation
    assert (tmp_path / "reader/weights").read_text() == "better"
    assert len(result.test_names) == 21


@pytest.mark.parametrize("name", ["lift.md", "lift.json", "lift.html", "reader/notes.txt"])
def test_measure_lift_rejects_output_directory_with_user_file(measure_lift, tmp_path, name):
    (path := tmp_path / name).parent.mkdir(exist_ok=True)
    path.write_text("my notes")
    with pytest.raises(UserError, match=f"{Path(name).parts[0]}: the evaluation would overwrite"):
        measure_lift(TEST_ONLY_SPLIT, "better")
    assert path.read_text() == "my notes"
    assert not (tmp_path / "arms").exists()


def test_measure_lift_rejects_locked_output_directory(measure_lift, tmp_path):
    with lock_directory(tmp_path), pytest.raises(UserError, match="another run is writing"):
        measure_lift(TEST_ONLY_SPLIT, "better")


def test_measure_lift_keeps_previous_result_when_disk_is_full(measure_lift, tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    measure_lift(TEST_ONLY_SPLIT, "worse")
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "copyfile", raise_disk_full)
        with pytest.raises(UserError, match=r"reader: cannot be written \(No space left"):
            measure_lift(TEST_ONLY_SPLIT, "better")
    assert (tmp_path / "reader/weights").read_text() == "worse"
    assert "worse" in (tmp_path / "lift.json").read_text()
    measure_lift(TEST_ONLY_SPLIT, "better")
    assert (tmp_path / "reader/weights").read_text() == "better"
