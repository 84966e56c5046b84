import json
from pathlib import Path

import numpy as np
import pytest

from ocr_eval.metrics import Estimate
from ocr_eval.report import check_output_directory
from ocr_eval.results import MIXED, REAL_ONLY, RESULT_FILE, ArmResult, RunResult, load_lift_result, recommend_arm

# Written by `ocr_eval.lift --reader small --steps 5 --batch-size 2` of version 0.2.0.
RELEASED_DIRECTORY = Path(__file__).parents[1] / "released" / "lift"


def create_arm_result(name, cer, validation_cer=0, change=None, schedule=None):
    return ArmResult(
        name=name,
        real_lines=100,
        synthetic_set="run" if name == MIXED else "",
        synthetic_lines=0,
        schedule=schedule,
        too_narrow=0,
        shared_wording=0,
        rates={"cer": Estimate(value=cer, low=cer, high=cer)},
        change=change and {"cer": Estimate(value=np.mean(change), low=change[0], high=change[1])},
        runs=(RunResult(seed=0, best_step=1, validation_cer=validation_cer, cer=cer, readings=()),),
    )


def test_recommend_arm_selects_schedule_by_validation_cer():
    best_on_test = create_arm_result(MIXED, 5, validation_cer=9, change=(-16, -14), schedule=(1, 0))
    best_on_validation = create_arm_result(MIXED, 10, validation_cer=8, change=(-11, -9), schedule=(0.9, 0.5))
    arm, recommendation = recommend_arm([create_arm_result(REAL_ONLY, 20), best_on_test, best_on_validation])
    assert arm is best_on_validation
    assert "90% to 50%" in recommendation
    assert "50% fewer" in recommendation


@pytest.mark.parametrize(("change", "is_significant"), [((-2, 0.5), False), ((1, 3), True)])
def test_recommend_arm_selects_real_only_without_significant_gain(change, is_significant):
    mixed = create_arm_result(MIXED, 20 + np.mean(change), change=change, schedule=(1, 0))
    arm, recommendation = recommend_arm([create_arm_result(REAL_ONLY, 20), mixed])
    assert arm.name == REAL_ONLY
    assert "did not help" in recommendation
    assert ("not statistically significant" not in recommendation) == is_significant


def test_load_lift_result_preserves_every_value_of_released_file():
    path = RELEASED_DIRECTORY / RESULT_FILE
    assert load_lift_result(path).model_dump(mode="json", exclude_unset=True) == json.loads(path.read_bytes())


def test_build_table_reproduces_released_rows():
    markdown_rows = (RELEASED_DIRECTORY / "lift.md").read_text(encoding="utf-8").splitlines()[2:5]
    expected = [[cell.strip() for cell in row.strip("|").split("|")] for row in markdown_rows]
    assert load_lift_result(RELEASED_DIRECTORY / RESULT_FILE).build_table()[1:] == expected


def test_check_output_directory_accepts_released_outputs():
    check_output_directory(RELEASED_DIRECTORY)
