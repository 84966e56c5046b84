"""Rewrite a line in given conventions of punctuation and tone placement, and count those that a line follows."""

import unicodedata
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import regex

from handwriting.text.config import MARK_PATTERN, PunctuationConfig
from handwriting.unicode import TONES

CLOSING_MARKS = {"(": ")", "[": "]", "«": "»", "“": "”", "（": "）"}  # by opening mark

_OPENING_MARKS = {closing: opening for opening, closing in CLOSING_MARKS.items()}
_MARK_RUN_PATTERN = regex.compile(rf"({MARK_PATTERN})\1*")  # "..." is spaced as one mark
_TONE_CLASS = f"[{''.join(TONES)}]"
# Conventions differ only for oa, oe and uy at the end of a syllable. The u of "qu" belongs to the consonant.
_DIPHTHONG_PATTERN = regex.compile(
    rf"(?i)(?<!q)(?|(o)({_TONE_CLASS}?)([ae])|(u)({_TONE_CLASS}?)(y))({_TONE_CLASS}?)(?![\p{{L}}\p{{M}}])"
)


class MarkGap(NamedTuple):
    """The position beside a mark where a space may stand. `text[start:end]` is that space, or empty."""

    key: str  # the field of `PunctuationConfig` that applies
    mark: str
    start: int
    end: int


def count_tone_placements(text: str) -> tuple[int, int]:
    """Return the number of syllables with the tone on the first vowel ("Hòa"), and on the second ("Hoà")."""
    matches = _DIPHTHONG_PATTERN.findall(unicodedata.normalize("NFD", text))
    return sum(bool(match[1]) for match in matches), sum(bool(match[3]) for match in matches)


def move_tones(text: str, *, to_second_vowel: bool) -> str:
    """Put the tone of every final oa, oe and uy on the same vowel."""
    template = r"\1\3\2\4" if to_second_vowel else r"\1\2\4\3"
    return unicodedata.normalize("NFC", _DIPHTHONG_PATTERN.sub(template, unicodedata.normalize("NFD", text)))


def iterate_mark_gaps(text: str) -> Iterator[MarkGap]:
    """Yield the gaps beside the marks of `text`, except at its ends and within numbers such as "12/5".

    A straight double quote is reported as “ or ”. Between two marks, the second one applies, unless the first opens.
    """
    is_quote_open, previous_end = False, 0
    for match in _MARK_RUN_PATTERN.finditer(text):
        mark, (start, end) = match[1], match.span()
        before, after = text[start - 1 : start], text[end : end + 1]
        if before.isdigit() and after.isdigit():
            continue
        if mark == '"':
            is_one_sided = bool(before.strip()) != bool(after.strip())
            is_quote_open = bool(after.strip()) if is_one_sided else not is_quote_open
            mark = "“" if is_quote_open else "”"
        if start > previous_end:
            yield MarkGap("space_before", mark, start - (before == " "), start)
        next_start = end + (after == " ")
        if next_start < len(text) and (mark in CLOSING_MARKS or not _MARK_RUN_PATTERN.match(text, next_start)):
            yield MarkGap("space_after", mark, end, previous_end := next_start)


def insert_marks(text: str, probabilities: Mapping[str, float], rng: np.random.Generator) -> str:
    """Add each mark after a word with its probability. An opening mark and its closing mark enclose the word."""
    marks, cumulative_weights = sorted(probabilities), np.cumsum([probabilities[key] for key in sorted(probabilities)])
    words = text.split(" ")
    for index, mark_index in enumerate(np.searchsorted(cumulative_weights, rng.random(len(words)), "right").tolist()):
        if mark_index < len(marks) and words[index].isalnum():
            mark = marks[mark_index]
            closing_mark = mark if mark == '"' else CLOSING_MARKS.get(mark)
            words[index] = mark + words[index] + closing_mark if closing_mark else words[index] + mark
    return " ".join(words)


def _remove_marks(text: str, keep: Mapping[str, float], quantile: float, separator: str) -> str:
    def rewrite_run(match: regex.Match[str]) -> str:
        mark = match[1]
        if quantile < keep.get(mark, keep.get(_OPENING_MARKS.get(mark, mark), 1)):
            return match[0]
        is_between_words = text[match.start() - 1 : match.start()].isalnum() and text[match.end() :][:1].isalnum()
        return separator if is_between_words and mark not in "'’" else ""

    return " ".join(_MARK_RUN_PATTERN.sub(rewrite_run, text).split()) or text


def rewrite_punctuation(text: str, config: PunctuationConfig, rng: np.random.Generator, *, use_spaces: bool) -> str:
    """Replace, remove and space the marks of `text`. The marks of a line share their random draws."""
    if config.replace:
        text = text.translate(str.maketrans(config.replace))
    if config.keep:
        text = _remove_marks(text, config.keep, rng.random(), " " if use_spaces else "")
    if config.space_before or config.space_after:
        quantile = rng.random()
        for key, mark, start, end in reversed(list(iterate_mark_gaps(text))):
            if (probability := getattr(config, key).get(mark)) is not None:
                text = text[:start] + (" " if quantile < probability else "") + text[end:]
    return text
