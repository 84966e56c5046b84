from dataclasses import replace

import pytest

from handwriting.datasets.synthetic import SyntheticSet
from handwriting.utils.errors import UserError
from ocr_eval.arms import Arm, ArmDirectory, compute_weights_digest, plan_arms
from ocr_eval.config import ArmTrainingConfig, LiftConfig
from tests.handwriting.synthetic_data import make_line

LINES = [make_line(seed) for seed in range(20)]
SYNTHETIC = SyntheticSet("run", "identity", ())
STYLED_SYNTHETIC = replace(SYNTHETIC, real_images=frozenset(line.digest for line in LINES[:6]))


def test_plan_arms_returns_arm_per_count_and_schedule():
    arms = plan_arms(LINES, [SYNTHETIC], LiftConfig(real_lines=(4, 9), schedules=((1, 0), (0.5, 0.5))))
    expected = [(count, schedule) for count in (4, 9, 20) for schedule in (None, (1, 0), (0.5, 0.5))]
    assert [(len(arm.real), arm.schedule) for arm in arms] == [(0, None), *expected]


def test_plan_arms_returns_nested_real_subsets():
    arms = plan_arms(LINES, [SYNTHETIC], LiftConfig(real_lines=(4, 9)))
    assert all(arm.real == arms[-1].real[: len(arm.real)] for arm in arms[1:])


def test_plan_arms_includes_lines_used_by_shards_in_smallest_subset():
    assert set(plan_arms(LINES, [STYLED_SYNTHETIC], LiftConfig(real_lines=(6,)))[1].real) == set(LINES[:6])


def test_plan_arms_rejects_count_below_lines_used_by_shards():
    with pytest.raises(UserError, match="5 is less than the 6 real training lines"):
        plan_arms(LINES, [STYLED_SYNTHETIC], LiftConfig(real_lines=(5,)))


def test_plan_arms_rejects_count_above_dataset_size():
    with pytest.raises(UserError, match="21 exceeds the 20 real training lines"):
        plan_arms(LINES, [SYNTHETIC], LiftConfig(real_lines=(21,)))


def test_compute_directory_name_matches_released_version(monkeypatch):
    monkeypatch.setattr("ocr_eval.arms.version", lambda _: "0.2.0")
    arm = Arm(LINES, replace(SYNTHETIC, last_index=99, generator="pen"), (0.9, 0.3), seed=1)
    assert arm.compute_directory_name(LiftConfig().arm_config) == "4d129a302669d892"


def test_compute_directory_name_changes_with_pretrained_weights(tmp_path):
    config, names = ArmTrainingConfig(reader=str(tmp_path)), []
    for content in ("old", "old", "new"):
        (tmp_path / "model.safetensors").write_text(content)
        names.append(Arm(LINES).compute_directory_name(config, compute_weights_digest(config)))
    assert names[0] == names[1] != names[2]


def test_predict_loads_released_cache_files(tmp_path):
    (tmp_path / "best.json").write_text('{"step":5,"validation_cer":93.75,"too_narrow":0}')
    (tmp_path / "readings-51f6542525e87774.json").write_text('["cached"]')
    predictions = ArmDirectory(tmp_path).predict(LINES[:1], "cpu")
    assert (predictions.best.validation_cer, predictions.texts) == (93.75, ["cached"])


def test_load_best_result_rejects_corrupt_file(tmp_path):
    (tmp_path / "best.json").write_text("{")
    with pytest.raises(UserError, match="corrupt; delete it"):
        ArmDirectory(tmp_path).load_best_result()
