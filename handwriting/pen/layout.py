"""Position deformed letters along a straight baseline, before slant is applied."""

import re
from string import ascii_letters, ascii_lowercase
from typing import NamedTuple

import numpy as np

from handwriting.pen.deformation import deform_glyphs
from handwriting.pen.glyph import Glyph, Points
from handwriting.pen.style import WriterStyle
from handwriting.unicode import COMMA_ABOVE_RIGHT, DOT_BELOW, HORN, get_written_marks, split_letter

_KERNED_AFTER_CAPITALS = "acegmnopqrsuvwxyz"
_OVERLAPPING_LETTERS = frozenset("adeghkmnopqsuvwxyz")  # thin or open letters would become illegible
# Successors that need a minimum gap: "cl" would resemble d, "ci" a, "lo" b and "rn" m, and an I is only a stem.
_AMBIGUOUS_PAIRS = {"b": ascii_lowercase, "c": ascii_lowercase, "l": "aceo", "o": "bchikl", "r": "imn"}
_AMBIGUOUS_PAIRS |= {"I": ascii_letters, "H": "I", "M": "I", "N": "I"}
_MEAN_OVERLAP = 0.18
_MAX_OVERHANG_FRACTION = 0.3  # of a word gap, from either side
_TOKEN_PATTERN = re.compile(r"[^\W\d_]+|[^ ]")  # a word, or any other single character


class PositionedLetter(NamedTuple):
    """A base character at its position in the line. `left` and `right` exclude lowercase ascenders and descenders."""

    text_index: int
    base: str
    marks: str
    glyph: Glyph
    points: Points
    left: float
    right: float
    top: float
    upper_span: tuple[float, float]  # left and right of the upper half


def has_isolated_horn(base: str, marks: str) -> bool:
    """Return whether the letter is an o with a horn and no mark above, where the horn could resemble a tone mark."""
    return base in "oO" and marks.replace(DOT_BELOW, "") == HORN


def layout_letters(text: str, style: WriterStyle, rng: np.random.Generator) -> list[PositionedLetter]:
    """Deform and position the base characters of `text`. Spaces get no entry."""
    text_indices = [index for index, character in enumerate(text) if character != " "]
    decomposed = [split_letter(text[index]) for index in text_indices]
    bases = [symbols[0] for symbols in decomposed]
    token_lengths = map(len, _TOKEN_PATTERN.findall(text))
    word_positions = [index / (length - 1 or 1) for length in token_lengths for index in range(length)]
    allographs = [
        style.get_allograph(base, is_word_final=position == 1)
        for base, position in zip(bases, word_positions, strict=True)
    ]
    deformed = deform_glyphs(bases, allographs, word_positions, style, rng)
    x, y = deformed.real.copy(), deformed.imag.copy()
    point_counts = np.array([len(allograph.glyph.points) for allograph in allographs])
    starts = point_counts.cumsum() - point_counts
    # Lowercase loops may overhang. Capitals and digits may not, because context cannot disambiguate them.
    in_body = np.array([not base.islower() for base in bases]).repeat(point_counts) | (np.abs(y - 0.55) < 0.7)
    in_body |= (~np.logical_or.reduceat(in_body, starts)).repeat(point_counts)  # a superscript letter, such as º
    tops = np.maximum.reduceat(y, starts)
    body_spans, full_spans = _compute_spans(x, in_body, starts), _compute_spans(x, np.ones_like(in_body), starts)
    upper_spans = _compute_spans(x, y > 0.5 * tops.repeat(point_counts), starts)
    jitters = rng.uniform(-style.unsteadiness, style.unsteadiness, len(bases)).tolist()
    letters: list[PositionedLetter] = []
    for index, (text_index, start, top) in enumerate(zip(text_indices, starts.tolist(), tops.tolist(), strict=True)):
        base, marks, glyph, jitter = bases[index], decomposed[index][1:], allographs[index].glyph, jitters[index]
        body_left, body_right = body_spans[index]
        if not letters:
            left = 0.0
        elif text[text_index - 1] == " ":
            overhangs = full_spans[index - 1][1] - body_spans[index - 1][1], body_left - full_spans[index][0]
            left = letters[-1].right + style.word_gap * (1 + 0.2 * jitter) + (0.25 if HORN in letters[-1].marks else 0)
            left += sum(max(0, overhang - _MAX_OVERHANG_FRACTION * style.word_gap) for overhang in overhangs)
        else:
            previous = letters[-1]
            left = previous.right + _compute_gap(previous, base, marks, style) + 0.06 * jitter
            can_overlap = base in _OVERLAPPING_LETTERS and previous.base in _OVERLAPPING_LETTERS
            if can_overlap and base not in _AMBIGUOUS_PAIRS.get(previous.base, ""):
                left += style.letter_overlap * (0.1 * jitter - _MEAN_OVERLAP)
        shift = left - body_left
        points, right = deformed[start : start + len(glyph.points)] + shift, body_right + shift
        upper_span = upper_spans[index][0] + shift, upper_spans[index][1] + shift
        letters.append(PositionedLetter(text_index, base, marks, glyph, points, left, right, top, upper_span))
    return letters


def _compute_spans(x: np.ndarray, is_included: np.ndarray, starts: np.ndarray) -> list[tuple[float, float]]:
    """Return the minimum and maximum `x` over the included points of each letter. Letters begin at `starts`."""
    penalties = np.where(is_included, 0.0, 99.0)
    lefts, rights = np.minimum.reduceat(x + penalties, starts), np.maximum.reduceat(x - penalties, starts)
    return list(zip(lefts.tolist(), rights.tolist(), strict=True))


def _compute_gap(previous: PositionedLetter, base: str, marks: str, style: WriterStyle) -> float:
    """Return the kerned gap between `previous` and the next character, which consists of `base` and `marks`."""
    gap = style.letter_gap
    if not (base.isalpha() and previous.base.isalpha()):
        gap += 0.14 + (0.7 * style.comma_gap if base == "," and not previous.base.isdigit() else 0)
    if base in _AMBIGUOUS_PAIRS.get(previous.base, ""):
        gap = max(gap, style.stroke_width + 0.1 + 0.16 * style.looseness)
    elif previous.base.isupper() and base in _KERNED_AFTER_CAPITALS:
        lower_half_x = previous.points.real[previous.points.imag < 1.15]
        gap -= min(previous.right - lower_half_x.max(initial=previous.left), 0.12 if marks else 0.4)
    if HORN in previous.marks:
        min_factor = 0.45 if has_isolated_horn(previous.base, previous.marks) else 0
        gap += 0.3 * style.accent_size * max(min_factor, 1 - 1.2 * style.looseness)
    if previous.base.islower() and get_written_marks(previous.base, previous.marks) == COMMA_ABOVE_RIGHT:
        gap += 0.35
    if base in "ijlt" and previous.marks.strip(DOT_BELOW):
        gap += 0.12  # clearance for the previous letter's accent
    if marks and base in "iI":  # an i is narrower than its accent
        gap += 0.1
    if previous.marks and previous.base in "iI":
        gap += 0.12
    return gap
