"""The result of a lift experiment: the schema of lift.json, its table, and the recommendation."""

from collections.abc import Sequence
from pathlib import Path
from statistics import mean
from typing import Literal

from pydantic import ValidationError

from handwriting.utils.config import BaseRecord
from ocr_eval.config import LiftConfig, Schedule
from ocr_eval.error_analysis import NGRAM_WORD_COUNT, Confusion, LineError
from ocr_eval.metrics import MIN_TEST_LINES, Estimate

RESULT_FILE = "lift.json"
REAL_ONLY = "real only"
SYNTHETIC_ONLY = "synthetic only"
MIXED = "both"
PRETRAINED_PREFIX = "pretrained: "
SELF_TRAINED_SUFFIX = " + unlabeled"

RATE_TITLES = {
    "wer": "WER",
    "exact_lines": "Exact lines",
    "case_folded_cer": "Case-folded CER",
    "accent_errors": "Accent errors",
}

_TOO_FEW_TEST_LINES = (
    f"No recommendation: a confidence interval requires at least {MIN_TEST_LINES} test lines. Label more lines."
)
_CROSS_VALIDATION_HINT = (
    f"With {MIN_TEST_LINES} or more labeled lines in total, the evaluation uses cross-validation, provided that the "
    "shards were generated without --real and --styles."
)


class RunResult(BaseRecord):
    """The result of training an arm with one seed. The field names are keys of lift.json."""

    seed: int
    best_step: int
    validation_cer: float
    cer: float
    readings: tuple[str, ...]  # the prediction for each test line


class ArmResult(BaseRecord):
    """The result of an arm over all seeds. The field names are keys of lift.json."""

    name: str  # REAL_ONLY, SYNTHETIC_ONLY or MIXED, optionally with PRETRAINED_PREFIX and SELF_TRAINED_SUFFIX
    real_lines: int
    synthetic_set: str  # empty for REAL_ONLY
    synthetic_lines: int
    schedule: Schedule | None
    too_narrow: int  # real lines skipped because the image has fewer CTC frames than the label requires
    shared_wording: int  # test lines that `find_ngram_overlap` finds in the arm's training text
    rates: dict[str, Estimate]  # means over `runs`
    # Percentage points from the real-only arm with the same initial weights and `real_lines`, or with all lines if 0.
    change: dict[str, Estimate] | None
    runs: tuple[RunResult, ...]
    unlabeled_lines: int = 0
    total_change: dict[str, Estimate] | None = None  # of a pretrained arm, from the real-only arm trained from scratch

    @property
    def is_pretrained(self) -> bool:
        """Whether the arm started from the bundled recognizer."""
        return self.name.startswith(PRETRAINED_PREFIX)

    @property
    def validation_cer(self) -> float:
        """The mean validation CER of `runs`."""
        return mean(run.validation_cer for run in self.runs)

    def format_schedule(self) -> str:
        """Return "START% to END%", or "-" if the arm has no schedule."""
        return "{:.0%} to {:.0%}".format(*self.schedule) if self.schedule else "-"


class LiftResult(BaseRecord):
    """The contents of lift.json."""

    format_version: Literal[1] = 1
    settings: LiftConfig
    split: str  # describes how the test lines were selected
    real_lines_behind_shards: int  # real training lines used for the shards' styles, weights or adaptation
    test_names: tuple[str, ...]
    test_labels: tuple[str, ...]
    arms: tuple[ArmResult, ...]
    recommendation: str
    worst_lines: tuple[LineError, ...]  # of the recommended arm, like `confusions`
    confusions: tuple[Confusion, ...]

    def build_table(self) -> list[list[str]]:
        """Return a header row, then a row for each arm."""

        def format_change(change: dict[str, Estimate] | None) -> str:
            return change["cer"].format_interval("+.1f") if change else "-"

        has_total_change = any(arm.total_change for arm in self.arms)
        has_several_sets = len({arm.synthetic_set for arm in self.arms} - {""}) > 1
        rows = [
            {
                "Trained on": f"{arm.name} ({arm.synthetic_set})"
                if has_several_sets and arm.synthetic_set
                else arm.name,
                "Real": f"{arm.real_lines:,}",
                "Synthetic": f"{arm.synthetic_lines:,}",
                "Synthetic fraction": arm.format_schedule(),
                "CER": arm.rates["cer"].format_interval(),
                "CER vs. real only": format_change(arm.change),
                **({"CER vs. from scratch": format_change(arm.total_change)} if has_total_change else {}),
                **{title: f"{arm.rates[rate].value:.1f}" for rate, title in RATE_TITLES.items() if rate in arm.rates},
                "Text overlap": f"{arm.shared_wording:,}",
            }
            | ({"CER by seed": ", ".join(f"{run.cer:.1f}" for run in arm.runs)} if len(arm.runs) > 1 else {})
            for arm in self.arms
        ]
        return [list(rows[0]), *(list(row.values()) for row in rows)]

    def build_notes(self) -> list[str]:
        """Return the sentences that explain the table."""
        config = self.settings
        has_intervals = self.arms[0].rates["cer"].low is not None
        intervals = "with 95% paired bootstrap intervals" if has_intervals else "too few for confidence intervals"
        notes = [
            f"Error rates in % on {len(self.test_labels):,} real test lines ({self.split}), {intervals}.",
            f"Each arm trained the {config.reader} recognizer for {config.steps:,} steps at batch size "
            f"{config.batch_size}, and was tested at the step with the lowest validation CER.",
            f"Text overlap counts the test labels that equal a training label or share {NGRAM_WORD_COUNT} consecutive "
            "words with one.",
        ]
        if any(arm.is_pretrained for arm in self.arms):
            notes.append(
                f"Pretrained arms instead fine-tuned the bundled recognizer for {config.pretrained_steps:,} steps. "
                "CER vs. real only compares arms with the same initial weights, so it is the effect of the data alone."
            )
        if unlabeled_count := max(arm.unlabeled_lines for arm in self.arms):
            notes.append(f"Unlabeled images used for self-training: {unlabeled_count:,}.")
        if seen_count := self.real_lines_behind_shards:
            notes.append(f"Real training lines used to generate the synthetic lines: {seen_count:,}.")
        if too_narrow_count := max(arm.too_narrow for arm in self.arms):
            notes.append(f"Real training lines skipped as too narrow for their label: {too_narrow_count:,}.")
        return notes

    def format_markdown(self) -> str:
        """Return the table, the notes and the recommendation."""
        return "\n".join(
            [format_markdown_table(self.build_table()), "", *self.build_notes(), "", self.recommendation, ""]
        )


def load_lift_result(path: Path) -> LiftResult | None:
    """Load lift.json from `path`. Return None if the file is missing or invalid."""
    try:
        return LiftResult.model_validate_json(path.read_bytes())
    except FileNotFoundError, ValidationError:
        return None


def format_markdown_table(rows: Sequence[Sequence[str]]) -> str:
    """Return a table with padded columns, so that it is also readable in a terminal. `rows[0]` is the header."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths, strict=True))} |" for row in rows)


def recommend_arm(arms: Sequence[ArmResult]) -> tuple[ArmResult, str]:
    """Return the arm whose recognizer is saved, and an explanation. Test lines never select a pretrained arm."""
    from_scratch, advice = _recommend_data([arm for arm in arms if not arm.is_pretrained])
    pretrained = [arm for arm in arms if arm.is_pretrained and arm.real_lines == from_scratch.real_lines]
    if not pretrained:
        return from_scratch, advice
    if from_scratch.real_lines:
        candidates = [arm for arm in reversed(arms) if arm.real_lines == from_scratch.real_lines]
    else:  # synthetic validation lines cannot show whether pretraining helps on real ones
        candidates = [arm for arm in pretrained if arm.unlabeled_lines] or [from_scratch]
    best = min(candidates, key=lambda arm: arm.validation_cer)
    summary = f"The saved recognizer ({best.name}) has a CER of {best.rates['cer'].value:.1f}%"
    if best.total_change:
        baseline_cer = best.rates["cer"].value - best.total_change["cer"].value
        summary += f", against {baseline_cer:.1f}% for your real lines alone from scratch"
    return best, f"{summary}. For training from scratch: {advice}"


def _recommend_data(arms: Sequence[ArmResult]) -> tuple[ArmResult, str]:
    """Return the best of `arms`, which were trained from scratch, and advice on what to train on.

    Validation CER selects among the synthetic sets and schedules. The test lines only decide whether the selected arm
    is better than the real-only arm.
    """
    real_count = max(arm.real_lines for arm in arms)
    candidates = [arm for arm in arms if arm.real_lines == real_count and arm.name != REAL_ONLY]
    best = min(candidates, key=lambda arm: arm.validation_cer)
    best_cer = best.rates["cer"].value
    if not real_count:
        if best.rates["cer"].low is None:
            return best, _TOO_FEW_TEST_LINES
        return best, (
            f"A recognizer trained only on {best.synthetic_set} has a CER of {best_cer:.1f}% on your lines. To lower "
            "it and to compare with real data, label 100 or more lines and pass them as --real."
        )
    change = best.change["cer"] if best.change else None
    if change is None or change.low is None or change.high is None:
        # Prefer the mixed arm, because so few real lines do not cover the alphabet.
        return best, f"{_TOO_FEW_TEST_LINES} {_CROSS_VALIDATION_HINT}"
    baseline = next(arm for arm in arms if arm.real_lines == real_count and arm.name == REAL_ONLY)
    baseline_cer = baseline.rates["cer"].value
    comparison = f"CER changed from {baseline_cer:.1f}% to {best_cer:.1f}%"
    if change.high < 0:
        return best, (
            f"Mix your {real_count:,} lines with {best.synthetic_set}, and change the synthetic fraction from "
            f"{best.format_schedule()} during training. {comparison}, which is {1 - best_cer / baseline_cer:.0%} fewer "
            "errors."
        )
    caveat = ", which is not statistically significant" if change.low <= 0 else ""
    return baseline, (
        f"The synthetic lines did not help: {comparison}{caveat}. Train on your {real_count:,} real lines only, or "
        "evaluate again with more --steps, because mixed training converges more slowly."
    )
