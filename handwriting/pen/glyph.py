"""A character as centerline strokes.

Points are complex numbers x + iy in x-heights, with y pointing up: baseline 0, x-height 1, ascenders and capitals 2.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Points = NDArray[np.complex128]

_POINT_SPACING = 0.11
_TOP_EXIT_LETTERS = "orvw"


@dataclass(frozen=True, slots=True)
class Glyph:
    """The strokes of one character. Joins attach at point indices, which stay valid under any deformation."""

    points: Points  # all strokes, concatenated
    stroke_lengths: tuple[int, ...]  # in points
    center_x: float
    entry_index: int
    exit_index: int
    has_stroke_order: bool  # false for glyphs from fonts


def clamp(value: float, low: float, high: float) -> float:
    """Clip a scalar, faster than `np.clip`."""
    return low if value < low else high if value > high else value


def resample_stroke(stroke: Points) -> Points:
    """Resample `stroke` at equal intervals of arc length."""
    arc_lengths = np.concatenate([[0], np.cumsum(np.abs(np.diff(stroke)))])
    point_count = max(3, round(arc_lengths[-1] / _POINT_SPACING) + 1)
    return np.asarray(np.interp(np.linspace(0, arc_lengths[-1], point_count), arc_lengths, stroke), np.complex128)


def build_glyph(character: str, strokes: list[Points], *, has_stroke_order: bool = False) -> Glyph:
    """Concatenate `strokes`, and locate the center and the join points of `character`."""
    points = np.concatenate(strokes)

    def find_outermost(direction: int, min_y: float, max_y: float) -> int:
        penalties = np.where((points.imag < min_y) | (points.imag > max_y), 100, 0)
        return int(np.argmax(direction * points.real - penalties))

    body_range = (-0.1, 1.25) if character.islower() else (-9, 9)
    exit_range = (0.55, 1.1) if character in _TOP_EXIT_LETTERS else (-0.1, 0.4)
    return Glyph(
        points=points,
        stroke_lengths=tuple(map(len, strokes)),
        center_x=float(points.real[[find_outermost(-1, *body_range), find_outermost(1, *body_range)]].mean()),
        entry_index=find_outermost(-1, 0.25 if character in "es" else 0.5, 1.05),
        exit_index=find_outermost(1, *exit_range),
        has_stroke_order=has_stroke_order,
    )
