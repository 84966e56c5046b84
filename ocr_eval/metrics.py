"""Character and word error rates (CER, WER), with paired bootstrap confidence intervals."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
import regex
from rapidfuzz.distance import Levenshtein

from handwriting.unicode import clean_text, strip_marks
from handwriting.utils.config import BaseRecord
from handwriting.utils.rng import create_rng

RESAMPLE_COUNT = 2000
MIN_TEST_LINES = 20  # with fewer, the bootstrap underestimates the width of the interval

_SPACE_AT_PUNCTUATION = regex.compile(r" (?=\p{P})|(?<=\p{P}) ")
_WORD = regex.compile(r"\p{P}|[^\p{P} ]+")  # a punctuation mark counts as a word


class ErrorCounts(NamedTuple):
    """The length of a label, and the edit distances from it to a prediction."""

    characters: int
    words: int
    character_edits: int
    word_edits: int
    case_folded_edits: int
    accent_edits: int  # character edits that disappear when diacritics are removed
    lines: int = 1
    exact_lines: int = 0


class Estimate(BaseRecord):
    """A rate in percent and its 95% confidence interval, which is None below `MIN_TEST_LINES` test lines."""

    value: float
    low: float | None = None
    high: float | None = None

    @classmethod
    def from_bootstrap(cls, rates: np.ndarray) -> Self:
        """Create an estimate from one array of `compute_bootstrap_rates`."""
        low, high = np.percentile(rates[1:], (2.5, 97.5))
        return cls(value=rates[0], low=low, high=high)

    def format_interval(self, format_spec: str = ".1f") -> str:
        """Return "VALUE (LOW to HIGH)", or "VALUE" if there is no interval."""
        if self.low is None or self.high is None:
            return f"{self.value:{format_spec}}"
        return f"{self.value:{format_spec}} ({self.low:{format_spec}} to {self.high:{format_spec}})"


def normalize_for_scoring(text: str) -> str:
    """Apply `clean_text`, and remove spaces next to punctuation."""
    return _SPACE_AT_PUNCTUATION.sub("", clean_text(text))


def count_errors(label: str, prediction: str) -> ErrorCounts:
    """Count the edits between `label` and `prediction`, after `normalize_for_scoring`."""
    label, prediction = normalize_for_scoring(label), normalize_for_scoring(prediction)
    character_edits = Levenshtein.distance(label, prediction)
    return ErrorCounts(
        characters=len(label),
        words=len(_WORD.findall(label)),
        character_edits=character_edits,
        word_edits=Levenshtein.distance(_WORD.findall(label), _WORD.findall(prediction)),
        case_folded_edits=Levenshtein.distance(label.lower(), prediction.lower()),
        accent_edits=character_edits - Levenshtein.distance(strip_marks(label), strip_marks(prediction)),
        exact_lines=int(label == prediction),
    )


def compute_cer(labels: Sequence[str], predictions: Sequence[str]) -> float:
    """Return the total character edits as a percentage of the total label length."""
    errors = list(map(count_errors, labels, predictions, strict=True))
    return 100 * sum(counts.character_edits for counts in errors) / sum(counts.characters for counts in errors)


def compute_raw_error_rates(labels: Sequence[str], predictions: Sequence[str]) -> tuple[float, float]:
    """Return CER and WER as fractions and without normalization, as papers on handwriting generation report them."""

    def compute_rate(tokenize: Callable[[str], Sequence[str]]) -> float:
        expected, actual = list(map(tokenize, labels)), map(tokenize, predictions)
        return sum(map(Levenshtein.distance, expected, actual, strict=True)) / sum(map(len, expected))

    return compute_rate(str), compute_rate(str.split)


def compute_bootstrap_rates(errors: Sequence[ErrorCounts]) -> dict[str, np.ndarray]:
    """Return each rate in percent, shape (1 + RESAMPLE_COUNT,): on all of `errors`, then on each resample.

    Inputs of equal length get the same resamples, so the difference of two results is a paired bootstrap.
    """
    counts, rng = np.array(errors), create_rng(0, "bootstrap")
    resampled_totals = [counts[rng.integers(len(counts), size=len(counts))].sum(axis=0) for _ in range(RESAMPLE_COUNT)]
    totals = dict(zip(ErrorCounts._fields, np.array([counts.sum(axis=0), *resampled_totals]).T, strict=True))
    return {
        "cer": 100 * totals["character_edits"] / totals["characters"],
        "wer": 100 * totals["word_edits"] / totals["words"],
        "case_folded_cer": 100 * totals["case_folded_edits"] / totals["characters"],
        "accent_errors": 100 * totals["accent_edits"] / totals["characters"],
        "exact_lines": 100 * totals["exact_lines"] / totals["lines"],
    }


def compute_estimates(rates: Mapping[str, np.ndarray], *, with_intervals: bool = True) -> dict[str, Estimate]:
    """Summarize each array of `compute_bootstrap_rates`."""
    return {
        name: Estimate.from_bootstrap(values) if with_intervals else Estimate(value=values[0])
        for name, values in rates.items()
    }
