"""Assemble the strokes of a line (letters, diacritics and connecting strokes), and apply slant and smooth noise."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise

import numpy as np

from handwriting.pen.diacritics import layout_diacritics
from handwriting.pen.glyph import Glyph, Points
from handwriting.pen.layout import PositionedLetter, layout_letters
from handwriting.pen.style import WriterStyle
from handwriting.unicode import HORN
from handwriting.utils.rng import sample_uniform

_ENTRY_STROKE_LETTERS = "bhiklmnprstuvwy"
_EXIT_STROKE_LETTERS = "acehilmntu"
_ROUND_LETTERS = "acdgoq"
_JOINING_CAPITALS = "ACEHKLMRUX"
_MAX_WORD_GAP_FRACTION = 0.25  # that an entry or exit stroke may cover
_BEZIER_TIMES = np.linspace(0, 1, 7)
_BEZIER_BASIS = np.stack([math.comb(3, k) * (1 - _BEZIER_TIMES) ** (3 - k) * _BEZIER_TIMES**k for k in range(4)])

type _Curve = tuple[complex, complex, complex, complex]  # the control points of a cubic Bézier curve


@dataclass(frozen=True, slots=True)
class Trajectory:
    """All strokes of one line, in x-heights."""

    points: Points  # all strokes, concatenated
    stroke_lengths: np.ndarray  # (strokes,)
    letters: list[PositionedLetter]
    upright_x: np.ndarray  # (points,), before slant and noise

    def compute_word_spans(self) -> np.ndarray:
        """Return the left and right of each word as (words, 2). A stroke belongs to the word nearest its centroid."""
        boundaries = [(last.right + first.left) / 2 for last, first in _find_word_gaps(self.letters)]
        starts, x = self.stroke_lengths.cumsum() - self.stroke_lengths, self.points.real
        word_indices = np.searchsorted(boundaries, np.add.reduceat(self.upright_x, starts) / self.stroke_lengths)
        spans = np.full((len(boundaries) + 1, 2), (x.max(), x.min()))
        np.minimum.at(spans[:, 0], word_indices, np.minimum.reduceat(x, starts))
        np.maximum.at(spans[:, 1], word_indices, np.maximum.reduceat(x, starts))
        return spans

    def compute_letter_spans(self, text_length: int) -> np.ndarray:
        """Return the left and right of each character at half x-height as (text_length, 2). A space spans its gap."""
        spans = np.zeros((text_length, 2))
        spans[[letter.text_index for letter in self.letters]] = [(letter.left, letter.right) for letter in self.letters]
        for letter, successor in pairwise(self.letters):
            spans[letter.text_index + 1 : successor.text_index] = letter.right, successor.left
        return spans


def build_trajectories(
    texts: Sequence[str], styles: Sequence[WriterStyle], rngs: Sequence[np.random.Generator], baseline_drift: float
) -> list[Trajectory]:
    """Return the trajectory of each text. `baseline_drift` scales the deviation from a straight baseline."""
    # Each step runs over the whole batch, so that its code stays in the CPU cache.
    letters = list(map(layout_letters, texts, styles, rngs, strict=True))
    marks = list(map(layout_diacritics, letters, styles, rngs, strict=True))
    return list(map(partial(_build_trajectory, baseline_drift), letters, marks, styles, rngs, strict=True))


def _build_trajectory(
    baseline_drift: float,
    letters: list[PositionedLetter],
    marks: list[tuple[Glyph, Points]],
    style: WriterStyle,
    rng: np.random.Generator,
) -> Trajectory:
    glyphs = [(letter.glyph, letter.points) for letter in letters] + marks
    curves = _sample_joins(letters, style, rng) + _build_word_end_strokes(letters, style)
    connections = np.array(curves, np.complex128).reshape(-1, 4) @ _BEZIER_BASIS  # (curves, 7)
    points = np.concatenate([*(points for _, points in glyphs), connections.ravel()])
    stroke_lengths = [length for glyph, _ in glyphs for length in glyph.stroke_lengths] + list(map(len, connections))

    x, y, unsteadiness = points.real.astype(np.float32), points.imag.astype(np.float32), style.unsteadiness
    y *= 1 + _sample_wave(x, (7, 19), 0.13 * unsteadiness, rng)
    y += _sample_wave(x + 0.6 * y, (1.1, 2.3), 0.035 * unsteadiness, rng)
    centered_y = y - 0.5
    slant = style.slant + _sample_wave(x, (5, 13), 0.1 * unsteadiness, rng) + style.bend * centered_y.clip(-1.5, 1.5)
    points.real = x + centered_y * slant + _sample_wave(y + 0.4 * x, (1.3, 2.9), 0.035 * unsteadiness, rng)
    tilt = rng.normal(0, 0.005) * (x - x.sum() / len(x))
    points.imag = y + baseline_drift * (_sample_wave(x, (9, 25, 70), 0.25 * unsteadiness, rng) + tilt)
    return Trajectory(points, np.array(stroke_lengths), letters, x)


def _sample_wave(x: np.ndarray, periods: tuple[float, ...], amplitude: float, rng: np.random.Generator) -> np.ndarray:
    """Return the mean of sinusoids of `x`, with random phases and randomly scaled `periods`."""
    total = np.zeros_like(x)
    for period in periods:
        total += np.sin(x * (math.tau / (period * sample_uniform(rng, 0.7, 1.4))) + sample_uniform(rng, 0, math.tau))
    total *= amplitude / len(periods)
    return total


def _sample_joins(letters: list[PositionedLetter], style: WriterStyle, rng: np.random.Generator) -> list[_Curve]:
    curves = []
    for first, second in pairwise(letters):
        can_join = second.text_index == first.text_index + 1 and second.base.islower()
        can_join &= first.base.islower() or (style.looseness > 0.5 and first.base in _JOINING_CAPITALS)
        # A join from the top of an o would obscure its horn.
        if can_join and not (first.base == "o" and HORN in first.marks) and rng.random() < style.join_rate:
            is_continuous = first.glyph.has_stroke_order and second.glyph.has_stroke_order
            # A stroke through the opening of a c would make it resemble an e.
            is_continuous &= style.has_continuous_joins and second.base != "c"
            curves.append(_build_continuous_join(first, second) if is_continuous else _build_short_join(first, second))
    return curves


def _build_short_join(first: PositionedLetter, second: PositionedLetter) -> _Curve:
    """Connect the facing sides of two letters with a concave arc."""
    start, end = first.points.item(first.glyph.exit_index), second.points.item(second.glyph.entry_index)
    control_y = min(start.imag, end.imag) + 0.2 * abs(end.imag - start.imag) - 0.05
    return _build_quadratic_curve(start, complex(0.35 * start.real + 0.65 * end.real, control_y), end)


def _build_continuous_join(first: PositionedLetter, second: PositionedLetter) -> _Curve:
    """Connect the rightmost stroke end of `first` to the first point of `second`, as if the pen were not lifted."""
    stroke_ends = [(first.points.item(stop - 1), stop) for stop in accumulate(first.glyph.stroke_lengths)]
    start, stop = max(stroke_ends, key=lambda pair: pair[0].real - (9 if pair[0].imag > 1.4 else 0))  # avoid high ends
    previous, end = first.points.item(stop - 3), second.points.item(0)
    tangent, chord = (start - previous) / (abs(start - previous) + 1e-6), end - start
    if end.imag > 1.4:  # stay low before rising to an ascender
        offset = 0.25 * chord.real - 0.3j * chord.imag
    else:  # pass above a round letter
        offset = 0.25j * chord.real if second.base in _ROUND_LETTERS else 0
    return start, start + tangent * min(0.35, 0.4 * abs(chord)), start + 0.6 * chord + offset, end


def _build_word_end_strokes(letters: list[PositionedLetter], style: WriterStyle) -> list[_Curve]:
    """Return the exit strokes that extend the words, then the entry strokes that rise to them from the baseline."""
    curves, gaps, max_length = [], _find_word_gaps(letters), _MAX_WORD_GAP_FRACTION * style.word_gap
    if (length := min(style.tail, max_length)) > 0.15:
        for letter in [*(last for last, _ in gaps), letters[-1]]:
            if letter.base in _EXIT_STROKE_LETTERS:
                start = letter.points.item(letter.glyph.exit_index)
                curves.append(_build_quadratic_curve(start, start + length * 0.55, start + length * (1 + 0.45j)))
    if (length := min(style.entry_stroke_length, max_length)) > 0.2:
        for letter in [letters[0], *(first for _, first in gaps)]:
            if letter.base in _ENTRY_STROKE_LETTERS:
                end = letter.points.item(letter.glyph.entry_index)
                curves.append(_build_quadratic_curve(end - length * (1 + 0.9j), end - length * (0.35 + 0.6j), end))
    return curves


def _find_word_gaps(letters: list[PositionedLetter]) -> list[tuple[PositionedLetter, PositionedLetter]]:
    return [(last, first) for last, first in pairwise(letters) if first.text_index > last.text_index + 1]


def _build_quadratic_curve(start: complex, control: complex, end: complex) -> _Curve:
    return start, (start + 2 * control) / 3, (end + 2 * control) / 3, end
