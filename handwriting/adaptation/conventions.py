"""Fit the address titles, tone placement, case and punctuation of a recipe's `text` section to real labels.

Each convention is counted in the labels and in generated lines. The result consists of probabilities and of marks
from the recipe's alphabet, so it cannot contain a word of a label.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import regex

from handwriting.text.addresses import find_units
from handwriting.text.config import MARK_PATTERN, TextConfig
from handwriting.text.conventions import CLOSING_MARKS, count_tone_placements, iterate_mark_gaps
from handwriting.unicode import to_title

_PRIOR_COUNT = 1  # the generated lines count as this many observations, which moderates a fit to very few labels
_MIN_OBSERVATION_COUNT = 3
_MIN_SPACING_DIFFERENCE = 0.15
_MIN_FREQUENCY_RATIO = 1.5  # a mark's frequency is left alone within this factor
_MAX_INSERTION_PROBABILITY = 0.15
_EQUIVALENT_MARKS = {"'": "’", "-": "–—"}  # what transcribers type for the marks that the sources generate
_SEPARATORS = "-–;"  # may take the role of commas, as between the parts of an address
_MARK_PATTERN = regex.compile(MARK_PATTERN)
_NUMBER_SEPARATOR_PATTERN = regex.compile(rf"(?<=\d){MARK_PATTERN}(?=\d)")


def _estimate_probability(count: float, total: float, prior: float) -> float:
    return round((count + _PRIOR_COUNT * prior) / (total + _PRIOR_COUNT), 2)


def fit_spelling(labels: Sequence[str], generated: Sequence[str], config: TextConfig) -> dict[str, Any]:
    """Return overrides for `address_titles` and `tone_on_second_vowel`, as far as `labels` show them."""
    if config.language != "vi":
        return {}
    overrides: dict[str, Any] = {}
    first_count, second_count = np.sum(list(map(count_tone_placements, labels)), axis=0).tolist()
    if total := first_count + second_count:
        is_unanimous = total >= _MIN_OBSERVATION_COUNT and not (first_count and second_count)
        prior = second_count / total if is_unanimous else 0.5
        overrides["tone_on_second_vowel"] = _estimate_probability(second_count, total, prior)
    generated_levels = {unit.level for line in generated for unit in find_units(line)}
    units = [unit for label in labels for unit in find_units(label) if not unit.is_numbered]
    for level in sorted(generated_levels):
        forms = Counter(unit.form for unit in units if unit.level == level)
        if forms.total() >= _MIN_OBSERVATION_COUNT:
            omitted = round(forms["omitted"] / forms.total(), 2)
            abbreviated = round(min(forms["abbreviated"] / forms.total(), 1 - omitted), 2)
            overrides.setdefault("address_titles", {})[level] = {"omitted": omitted, "abbreviated": abbreviated}
    return overrides


def _count_cases(lines: Sequence[str], language: str) -> np.ndarray:
    """Return the number of upper, lower, title and mixed case lines. Lines with under two cased letters are skipped."""
    counts = np.zeros(4)
    for line in lines:
        if sum(character.isupper() or character.islower() for character in line) >= 2:
            counts[[line.isupper(), line.islower(), line == to_title(line, language), True].index(True)] += 1
    return counts


def fit_case(labels: Sequence[str], generated: Sequence[str], config: TextConfig) -> dict[str, Any]:
    """Return an override for `case`. `generated` are lines without any case conversion."""
    real, natural = _count_cases(labels, config.language), _count_cases(generated, config.language)
    if real.sum() < _MIN_OBSERVATION_COUNT or not natural.any():
        return {}
    natural /= natural.sum()
    # Conversion never gives mixed case, so the mixed lines tell which fraction is left unconverted. Where the sources
    # rarely give mixed case, as with names, their most frequent case tells it.
    reference = 3 if natural[3] > 0.2 else int(natural.argmax())
    real = (real + _PRIOR_COUNT * natural) / (real.sum() + _PRIOR_COUNT)
    unconverted = min(1, real[reference] / natural[reference])
    excess = np.maximum(real - unconverted * natural, 0)[:3]
    upper, lower, title = (np.floor(100 * excess) / 100).tolist()  # rounded down, so that the sum is at most 1
    return {"case": {"upper": upper, "lower": lower, "title": title}}


def _count_marks(lines: Sequence[str]) -> Counter[str]:
    return Counter(_MARK_PATTERN.findall("\n".join(lines)))


def fit_mark_frequencies(labels: Sequence[str], generated: Sequence[str], config: TextConfig) -> dict[str, Any]:
    """Return overrides for `punctuation.replace`, `.keep` and `.insert`."""
    real = _count_marks(labels)
    replace = {
        mark: variant
        for mark, variants in _EQUIVALENT_MARKS.items()
        if real[variant := max(variants, key=real.__getitem__)] > real[mark] and variant in config.characters
    }
    scale = sum(map(len, labels)) / sum(map(len, generated))
    separators = {mark: sum(label.count(f"{mark} ") for label in labels) for mark in _SEPARATORS}
    separator = max(separators, key=separators.__getitem__)
    min_count = max(_MIN_OBSERVATION_COUNT, 2 * real[","], scale * _count_marks(generated)[","] / 2)
    if separators[separator] >= min_count and separator in config.characters:
        replace[","] = separator
    generated = [line.translate(str.maketrans(replace)) for line in generated]
    expected = {mark: count * scale for mark, count in _count_marks(generated).items()}
    # The pseudo-count keeps a mark whose absence may be chance, unless the labels avoid punctuation altogether.
    pseudo_count = 0.5 * min(1, (real.total() + 0.5) / (sum(expected.values()) + 0.5))
    ratios = {mark: (real[mark] + pseudo_count) / (count + 0.5) for mark, count in sorted(expected.items())}
    keep = {mark: round(ratio, 2) for mark, ratio in ratios.items() if ratio < 1 / _MIN_FREQUENCY_RATIO}

    outside_numbers = _count_marks([_NUMBER_SEPARATOR_PATTERN.sub("", label) for label in labels])
    word_count, insert = sum(len(label.split()) for label in labels), {}
    for mark, count in sorted(outside_numbers.items()):
        is_supported = config.characters.issuperset(mark + CLOSING_MARKS.get(mark, ""))
        if is_supported and count >= max(_MIN_OBSERVATION_COUNT, _MIN_FREQUENCY_RATIO * expected.get(mark, 0)):
            probability = (count - expected.get(mark, 0)) / word_count / (2 if mark == '"' else 1)
            insert[mark] = round(min(probability, _MAX_INSERTION_PROBABILITY), 3)
    for closing_mark in CLOSING_MARKS.values():  # it follows its opening mark
        keep.pop(closing_mark, None)
        insert.pop(closing_mark, None)
    return {"punctuation": {"replace": replace, "keep": keep, "insert": insert if config.spaces else {}}}


def _count_spaces(lines: Sequence[str]) -> dict[tuple[str, str], Counter[bool]]:
    counts: dict[tuple[str, str], Counter[bool]] = {}
    for line in lines:
        for key, mark, start, end in iterate_mark_gaps(line):
            counts.setdefault((key, mark), Counter())[end > start] += 1
    return counts


def fit_mark_spacing(labels: Sequence[str], generated: Sequence[str], config: TextConfig) -> dict[str, Any]:
    """Return overrides for `punctuation.space_before` and `.space_after`, for the marks whose spacing differs."""
    real_counts = _count_spaces(labels)
    overrides: dict[str, dict[str, float]] = {"space_before": {}, "space_after": {}}
    marks_in_use = {(key, mark): Counter[bool]() for key in overrides for mark in config.punctuation.insert}
    # Few labels show a rare mark. If they put a space before commas, they are tokenized, and space the others too.
    comma_counts = real_counts.get(("space_before", ","), Counter())
    is_tokenized = comma_counts[True] >= max(_MIN_OBSERVATION_COUNT, 4 * comma_counts[False])
    for (key, mark), counts in sorted((marks_in_use | _count_spaces(generated)).items()):
        current = counts[True] / counts.total() if counts else float(key == "space_after")
        real = real_counts.get((key, mark), Counter())
        if real.total() >= _MIN_OBSERVATION_COUNT:
            target = round(real[True] / real.total(), 2)
        else:
            target = 1 if is_tokenized and mark in ".;:?!()“”" else current
        if abs(target - current) >= _MIN_SPACING_DIFFERENCE:
            overrides[key][mark] = target
    return {"punctuation": overrides}
