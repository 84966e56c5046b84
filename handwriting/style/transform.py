"""The geometric part of a style (slant, width, bend and descender length) as an invertible warp, and its fitting.

With the warp applied afterwards, a small model only has to generate and verify upright text.
"""

import math
from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np
from scipy.ndimage import gaussian_filter1d

from handwriting.image.ops import BASELINE, HEIGHT, X_HEIGHT, fit_to_canvas, remap, scale_to_extent, trim_sides
from handwriting.pen.style import compute_vertical_scale
from handwriting.style.parameters import PARAMETER_RANGES, UPRIGHT_PEN, StyleParameters, clip_style_parameters
from handwriting.types import InkMask

_DESCENDER_START_ROW = BASELINE + 2
_MIN_X_SCALE = 0.65  # below this, loops fill in

_BIN_COUNT = 180  # one for each degree of orientation
_SMOOTHING_SIGMA_BINS = 3.5
_EXTENT_PIXELS = 40  # of the middle 80% of the ink; both lines are scaled to it, so that they are equally sharp
_STRETCHES = np.tile(np.geomspace(0.75, 1.35, 9), 11)  # with _SHEARS, the search grid
_SHEARS = np.linspace(-0.2, 0.2, 11).repeat(9)
_PRIOR_EDGE_PIXELS = 60  # regularizes short lines, whose orientations depend more on the text than on the style


@dataclass(frozen=True, slots=True)
class StyleTransform:
    """A warp from the mean style of UPRIGHT_PEN to a target style."""

    slant: float
    x_scale: float
    descender_scale: float
    bend: float

    @classmethod
    def from_parameters(cls, parameters: StyleParameters) -> Self:
        """Create the transform whose target style is `parameters`."""
        slant, width, descender = np.mean([UPRIGHT_PEN.slant, UPRIGHT_PEN.letter_width, UPRIGHT_PEN.descender], axis=1)
        x_scale = parameters["letter_width"] / width
        clipped = clip_style_parameters(parameters)
        accent_bottom = clipped["stroke_width"] + clipped["accent_lift"]
        accent_top = accent_bottom + clipped["accent_size"] * clipped["accent_height"]
        vertical_scale = compute_vertical_scale(clipped["ascender"], accent_top)
        return cls(
            slant=parameters["slant"] - slant * x_scale,
            x_scale=max(_MIN_X_SCALE, x_scale * vertical_scale),
            descender_scale=parameters["descender"] / descender,
            bend=parameters["bend"] / vertical_scale,
        )

    def apply(self, ink_mask: InkMask) -> InkMask:
        """Warp `ink_mask` from the canonical canvas onto one with the same baseline that fits the whole result."""
        start = _DESCENDER_START_ROW
        rows = np.arange(math.ceil(start + (HEIGHT - start) * self.descender_scale) + 1)
        shifts = self._compute_shifts(rows)
        columns = np.arange(math.floor(shifts.min()), math.ceil(ink_mask.shape[1] * self.x_scale + shifts.max()) + 1)
        source_rows = np.where(rows > start, start + (rows - start) / self.descender_scale, rows)
        return trim_sides(remap(ink_mask, (columns - shifts[:, None]) / self.x_scale, source_rows[:, None]), margin=3)

    def invert(self, ink_mask: InkMask) -> InkMask:
        """Warp `ink_mask`, which has the canonical baseline and any height, back onto the canonical canvas."""
        source_rows = self._map_rows(np.arange(HEIGHT))
        shifts = self._compute_shifts(source_rows)
        columns = np.arange(-shifts.max(), ink_mask.shape[1] - shifts.min(), self.x_scale)
        return trim_sides(remap(ink_mask, columns + shifts[:, None], source_rows[:, None]), margin=3)

    def map_columns(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return the columns to which `apply` moves the given pixels, up to a constant offset."""
        return np.asarray(columns * self.x_scale + self._compute_shifts(self._map_rows(rows)))

    def _map_rows(self, rows: np.ndarray) -> np.ndarray:
        start = _DESCENDER_START_ROW
        return np.where(rows > start, start + (rows - start) * self.descender_scale, rows)

    def _compute_shifts(self, rows: np.ndarray) -> np.ndarray:
        """Return the rightward shift, in pixels, of each of the warped line's `rows`."""
        heights = (BASELINE - rows) / X_HEIGHT - 0.5
        return np.asarray(X_HEIGHT * heights * (self.slant + self.bend * np.clip(heights, -1.5, 1.5)))


def remove_style_transform(ink_mask: InkMask, parameters: StyleParameters | None) -> InkMask:
    """Scale a deskewed line onto the canonical canvas, and invert the transform of `parameters` if they are given."""
    if not parameters:
        return fit_to_canvas(ink_mask)
    return StyleTransform.from_parameters(parameters).invert(fit_to_canvas(ink_mask, 2 * HEIGHT))


def fit_stretch_and_shear(line: InkMask, reference: InkMask) -> tuple[float, float]:
    """Return the horizontal stretch, and the shear after it, that give `line` the edge orientations of `reference`."""
    source, target = _compute_orientation_histogram(line), _compute_orientation_histogram(reference)
    if not (source.any() and target.any()):
        return 1, 0
    edges = source * np.exp(1j * np.pi * (np.arange(_BIN_COUNT) + 0.5) / _BIN_COUNT)
    warped_edges = (_STRETCHES[:, None] * edges.real - _SHEARS[:, None] * edges.imag) + 1j * edges.imag
    candidates = np.array([_bin_angles(np.angle(vectors), np.abs(vectors)) for vectors in warped_edges])
    distances = ((_normalize_histogram(candidates) - _normalize_histogram(target)) ** 2).sum(axis=1)
    penalties = np.log(_STRETCHES) ** 2 + 4 * _SHEARS**2
    best_index = np.argmin(distances + _PRIOR_EDGE_PIXELS / min(source.sum(), target.sum()) * penalties)
    return float(_STRETCHES[best_index]), float(_SHEARS[best_index])


def fit_style_parameters(parameters: StyleParameters, line: InkMask, reference: InkMask) -> StyleParameters:
    """Return `parameters`, with which `line` was warped, with the slant and letter width that match `reference`."""
    stretch, shear = fit_stretch_and_shear(line, reference)
    fitted = {"slant": stretch * parameters["slant"] + shear, "letter_width": stretch * parameters["letter_width"]}
    return {**parameters, **{name: float(np.clip(value, *PARAMETER_RANGES[name])) for name, value in fitted.items()}}


def _compute_orientation_histogram(ink_mask: InkMask) -> np.ndarray:
    """Return the approximate edge length in pixels for each orientation, clockwise from horizontal."""
    scaled = scale_to_extent(ink_mask, _EXTENT_PIXELS, 1.25 * _EXTENT_PIXELS, int(2.5 * _EXTENT_PIXELS))
    blurred = cv2.GaussianBlur(scaled, (0, 0), 1)
    dx, dy = (cv2.Scharr(blurred, cv2.CV_32F, *order) / (32 * 255) for order in ((1, 0), (0, 1)))
    magnitudes = cv2.magnitude(dx, dy)
    is_edge = magnitudes > 0.05
    return _bin_angles(np.arctan2(dx[is_edge], -dy[is_edge]), magnitudes[is_edge])


def _bin_angles(angles: np.ndarray, weights: np.ndarray) -> np.ndarray:
    bins = (angles / np.pi * _BIN_COUNT % _BIN_COUNT).astype(int) % _BIN_COUNT
    return np.bincount(bins, weights, _BIN_COUNT).astype(float)


def _normalize_histogram(histogram: np.ndarray) -> np.ndarray:
    """Smooth and normalize the last axis. With the square root, Euclidean distance becomes Hellinger distance."""
    smoothed = gaussian_filter1d(histogram, _SMOOTHING_SIGMA_BINS, mode="wrap")
    return np.asarray(np.sqrt(smoothed / smoothed.sum(axis=-1, keepdims=True)))
