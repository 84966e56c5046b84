"""Line normalization: ink extraction, removal of ruled lines and form frames, deskewing, scaling and deslanting.

Style references, training lines and recognizer inputs all pass through `normalize_line`. `restore_line` applies a
writer's slant and width to a normalized line.
"""

import math
from typing import NamedTuple

import cv2
import numpy as np

from handwriting.image.ops import (
    HEIGHT,
    INK_THRESHOLD,
    find_ink_span,
    remap,
    resize_to_height,
    to_grayscale,
    trim_sides,
)
from handwriting.types import ImageArray, InkMask

MARGIN = 8  # blank columns at both ends of a normalized line
MIDDLE_ROW = 35  # below the center, because diacritics need more rows than descenders
MAX_SLANT = 1.1  # horizontal shift per unit of height

_MAX_EXTRACTION_HEIGHT = 96
_CONTRAST_LUT = np.interp(np.arange(256), [40, 210], [0, 255]).astype(np.uint8)  # zeroes texture and faint rules
_RULE_SLOPES = np.linspace(-0.03, 0.03, 7)
_MIN_FRAME_HEIGHT_FRACTION = 0.5
_MAX_INK_FRACTION_OUTSIDE_FRAME = 0.02

_CENTERLINE_BANDWIDTH = 1.6  # standard deviation of the smoothing kernel, in image heights
_COLUMNS_PER_KNOT = 8
_INK_WEIGHT_LUT = np.clip(np.linspace(-0.3, 1, 256), 0, 1).astype(np.float32) ** 2  # ignores texture and faint rules

_TARGET_DEVIATION_PIXELS = 6.5  # mean distance of the ink from the middle row
_MAX_MAGNIFICATION = 3
_CANDIDATE_SLANTS = np.linspace(-0.5, MAX_SLANT, 17)
_SLANT_PRIOR_WIDTH = 60  # the line width in pixels at which the estimated slant is halved
_LINEAR_OFFSETS = np.arange(HEIGHT, dtype=np.float32) - MIDDLE_ROW
# Each output row's offset from the centerline. Outer rows are compressed, so that long strokes are not cropped.
_ROW_OFFSETS = _LINEAR_OFFSETS * (1 + 0.3 * (_LINEAR_OFFSETS / (HEIGHT / 2)) ** 4)


class NormalizedLine(NamedTuple):
    """A line of `HEIGHT` rows, and the slant that was removed from it. A positive slant leans to the right."""

    ink_mask: InkMask
    slant: float


def extract_ink(image: ImageArray) -> InkMask:
    """Remove the background and lighting, and scale the darkest strokes to 255."""
    gray = to_grayscale(image)
    kernel_size = max(3, gray.shape[0] // 4) | 1  # wider than any stroke
    ink_mask = cv2.morphologyEx(gray, cv2.MORPH_BLACKHAT, np.ones((kernel_size, kernel_size), np.uint8))
    noise_level = float(np.median(ink_mask[::2, ::2]))
    # The lower bound prevents the noise of a blank image from being amplified into ink.
    peak = max(float(np.percentile(ink_mask.max(axis=0), 90)), noise_level + 24)
    return np.clip((ink_mask.astype(np.float32) - noise_level) * (255 / (peak - noise_level)), 0, 255).astype(np.uint8)


def _find_frame_sides(ink_mask: InkMask, rules: InkMask) -> InkMask:
    """Return the vertical lines that connect two horizontal `rules`, as in a form's frame or a table's cells."""
    height, rows = len(ink_mask), np.arange(len(ink_mask))[:, None]
    is_rule = cv2.dilate(rules, np.ones((1, 9), np.uint8)) >= INK_THRESHOLD // 2
    top, bottom = is_rule.argmax(axis=0), height - 1 - is_rule[::-1].argmax(axis=0)
    is_framed_column = is_rule.any(axis=0) & (bottom - top >= _MIN_FRAME_HEIGHT_FRACTION * height)
    is_inside = (rows >= top) & (rows <= bottom) & is_framed_column
    # A frame encloses the writing. On ruled paper, a line that connects two rules is the stem of a letter.
    is_writing = (ink_mask >= INK_THRESHOLD) & ~is_rule
    if np.count_nonzero(is_writing & ~is_inside) > _MAX_INK_FRACTION_OUTSIDE_FRAME * np.count_nonzero(is_writing):
        return np.zeros_like(ink_mask)
    dilated = cv2.dilate(ink_mask, np.ones((5, 3), np.uint8))  # a side may have gaps and a slight tilt
    is_side = is_inside & (np.where(is_inside, dilated, 255).min(axis=0) >= INK_THRESHOLD)
    return np.asarray(cv2.dilate(np.where(is_side, dilated, 0), np.ones((3, 5), np.uint8)), np.uint8)


def _remove_rules(ink_mask: InkMask) -> InkMask:
    """Remove straight lines that are too long to be strokes. Strokes that cross them are darker and are preserved."""
    height, width = ink_mask.shape
    rules = ink_mask.min(axis=0, keepdims=True).repeat(height, axis=0)  # vertical rules span the whole image
    length = min(int(2.5 * height), width) | 1
    dilated = cv2.dilate(ink_mask, np.ones((3, 3), np.uint8))  # a rule may have gaps, or a slope between two candidates
    for slope in _RULE_SLOPES if width > 1.5 * height else ():
        rise = round(abs(slope) * length)
        kernel = np.zeros((rise + 1, length), np.uint8)
        cv2.line(kernel, (0, 0), (length - 1, rise), (1,))
        kernel = kernel[::-1] if slope < 0 else kernel
        anchor = (length - 1 - length // 2, rise - (rise + 1) // 2)
        rules = np.maximum(rules, cv2.dilate(cv2.erode(dilated, kernel), kernel[::-1, ::-1], anchor=anchor))
    rules = np.maximum(rules, _find_frame_sides(ink_mask, rules))
    strokes = np.where(ink_mask > 1.3 * rules, ink_mask, 0).astype(np.uint8)
    # Aliasing leaves dark spots on a thin, sloped rule. Unlike strokes, they have no ink nearby outside the rule.
    is_rule = rules >= INK_THRESHOLD
    strokes[is_rule & (cv2.dilate(np.where(is_rule, 0, strokes), np.ones((9, 9), np.uint8)) < INK_THRESHOLD)] = 0
    crossings = np.minimum(ink_mask, cv2.morphologyEx(strokes, cv2.MORPH_CLOSE, np.ones((7, 1), np.uint8)))
    return np.asarray(np.maximum(strokes, crossings), np.uint8)


def extract_writing(image: ImageArray) -> InkMask:
    """Return the ink of `image` at its original size, without ruled lines and frames."""
    ink_mask = _remove_rules(extract_ink(image))
    peaks = ink_mask.max(axis=0)
    if (peaks := peaks[peaks >= INK_THRESHOLD]).size:  # rescale, in case a darker frame determined the contrast
        ink_mask = np.asarray(cv2.convertScaleAbs(ink_mask, alpha=255 / np.percentile(peaks, 90)), np.uint8)
    return np.asarray(_CONTRAST_LUT[ink_mask], np.uint8)


def deskew(ink_mask: InkMask) -> InkMask:
    """Remove the slope and curvature of a line, and crop it to its ink."""
    ink_mask = trim_sides(ink_mask, margin=4)
    height, width = ink_mask.shape
    mass = ink_mask.sum(axis=0, dtype=np.float64)
    degree = min(2, width // (4 * height))  # in a short line, the letter shapes would be mistaken for a slope
    if degree and np.count_nonzero(mass) > height:
        positions = np.linspace(-1, 1, width)
        centroids = np.arange(height) @ ink_mask / np.maximum(mass, 1)
        drift = np.polyval(np.polyfit(positions, centroids, degree, w=np.sqrt(mass)), positions)
        drift = np.clip(drift - np.median(drift), -height, height)
        y, x = np.indices((height + int(np.ptp(drift)) + 1, width), np.float32)
        ink_mask = remap(ink_mask, x, y + (drift - drift.max()).astype(np.float32), cv2.INTER_LINEAR)
    top, bottom = find_ink_span(ink_mask, axis=0)
    return ink_mask[max(0, top - 2) : bottom + 2] if bottom else ink_mask


def extract_line_ink(image: ImageArray) -> InkMask:
    """Return the deskewed writing in a scan or photograph of one line."""
    gray = to_grayscale(image)
    return deskew(extract_writing(resize_to_height(gray, min(_MAX_EXTRACTION_HEIGHT, max(HEIGHT, len(gray))))))


def _fit_centerline(weights: np.ndarray) -> np.ndarray:
    """Return the (knots,) center rows of (height, knots) ink weights, by ridge-regularized local linear regression."""
    height, knot_count = weights.shape
    knots = np.arange(knot_count)
    offsets = (knots - knots[:, None]) * (_COLUMNS_PER_KNOT / height / _CENTERLINE_BANDWIDTH)
    kernel = np.exp(-0.5 * offsets**2) + 1e-6  # (knots, knots)
    mass, moment = weights.sum(axis=0) + 1e-6, np.arange(height) @ weights + 1e-6 * height / 2
    sum_weights, sum_x = kernel @ mass, (kernel * offsets) @ mass
    sum_y, sum_xy = kernel @ moment, (kernel * offsets) @ moment
    sum_xx = (kernel * offsets**2) @ mass + 0.15 * sum_weights  # the ridge term suppresses slopes in short lines
    return np.asarray((sum_xx * sum_y - sum_x * sum_xy) / (sum_xx * sum_weights - sum_x**2))


def estimate_centerline(ink_mask: InkMask) -> tuple[np.ndarray, float]:
    """Return the (width,) rows of the writing's centerline, and the mean absolute deviation of the ink from it."""
    height, width = ink_mask.shape
    knot_count = -(-width // _COLUMNS_PER_KNOT)
    weights = cv2.resize(_INK_WEIGHT_LUT[ink_mask], (knot_count, height), interpolation=cv2.INTER_AREA)
    centerline = _fit_centerline(weights)
    deviation = (np.abs(np.arange(height)[:, None] - centerline) * weights).sum() / (weights.sum() + 1e-6)
    return np.interp(np.arange(width), (np.arange(knot_count) + 0.5) * width / knot_count, centerline), float(deviation)


def deskew_and_scale(ink_mask: InkMask, height: int) -> InkMask:
    """Straighten the centerline and scale to `height` rows. Unlike `normalize_line`, this preserves the slant."""
    source_height, source_width = ink_mask.shape
    centerline, deviation = estimate_centerline(ink_mask)
    # Source pixels per output pixel, for a mean deviation of an eighth of the output height.
    step = float(np.clip(deviation, source_height / 16, source_height / 4)) / (height / 8)
    x = np.arange(0, source_width, step, dtype=np.float32)
    y = np.arange(height, dtype=np.float32) - 0.54 * height  # diacritics need more rows than descenders
    y = step * y * (1 + 0.3 * (2 * y / height) ** 4)  # outer rows are compressed, not cropped
    drift = centerline[x.astype(int).clip(max=source_width - 1)].astype(np.float32)
    if step > 1.3:
        ink_mask = np.asarray(cv2.GaussianBlur(ink_mask, (3, 3), 0.4 * step), np.uint8)
    return remap(ink_mask, x, y[:, None] + drift, cv2.INTER_LINEAR)


def _estimate_slant(ink_mask: InkMask, offsets: np.ndarray) -> float:
    """Return the slant whose removal maximizes the squared column sums. `offsets` are relative to the middle row."""
    padding = math.ceil(MAX_SLANT * np.abs(offsets).max())
    blurred = cv2.GaussianBlur(ink_mask, (3, 3), 0.6)
    scores = []
    for slant in _CANDIDATE_SLANTS.tolist():
        matrix = np.array([[1, slant, padding + slant * offsets[0]], [0, 1, 0]])
        sheared = cv2.warpAffine(blurred, matrix, (ink_mask.shape[1] + 2 * padding, len(ink_mask)))
        scores.append(float(np.square(sheared.sum(axis=0, dtype=np.float32)).sum()))
    if not max(scores):
        return 0
    best_index = int(np.clip(np.argmax(scores), 1, len(scores) - 2))
    left, center, right = scores[best_index - 1 : best_index + 2]
    vertex = np.clip(0.5 * (left - right) / min(left - 2 * center + right, -1e-6), -1, 1)  # parabolic interpolation
    return float(_CANDIDATE_SLANTS[best_index] + vertex * (_CANDIDATE_SLANTS[1] - _CANDIDATE_SLANTS[0]))


def normalize_line(ink_mask: InkMask) -> NormalizedLine:
    """Deskew, scale and deslant a line of any size, in a single interpolation."""
    ink_mask = trim_sides(ink_mask, margin=2)
    centerline, deviation = estimate_centerline(ink_mask)
    # Source pixels per output pixel.
    step = max(deviation / _TARGET_DEVIATION_PIXELS, len(ink_mask) / 3 / HEIGHT, 1 / _MAX_MAGNIFICATION)
    if step > 1.3:
        ink_mask = np.asarray(cv2.GaussianBlur(ink_mask, (0, 0), 0.4 * step), np.uint8)

    def resample(x: np.ndarray, offsets: np.ndarray, interpolation: int) -> InkMask:
        drift = centerline.astype(np.float32)[(step * x).astype(np.intp).clip(0, len(centerline) - 1)]
        return remap(ink_mask, step * x, step * offsets + drift, interpolation)

    width, offsets = ink_mask.shape[1] / step, _ROW_OFFSETS[:, None]
    half_size = resample(np.arange(0, width, 2, dtype=np.float32), _LINEAR_OFFSETS[::2, None], cv2.INTER_LINEAR)
    slant = _estimate_slant(half_size, _LINEAR_OFFSETS[::2] / 2) * width**2 / (width**2 + _SLANT_PRIOR_WIDTH**2)
    padding = MARGIN + math.ceil(abs(slant) * np.abs(offsets).max())
    x = np.arange(-padding, width + padding, dtype=np.float32) - slant * offsets
    return NormalizedLine(trim_sides(resample(x, offsets, cv2.INTER_CUBIC), MARGIN), slant)


def normalize_image(image: ImageArray) -> NormalizedLine:
    """Extract and normalize the writing in a scan or photograph of one line."""
    return normalize_line(extract_line_ink(image))


def map_restored_columns(rows: np.ndarray, columns: np.ndarray, slant: float, stretch: float) -> np.ndarray:
    """Return the columns to which `restore_line` moves the pixels at (`rows`, `columns`)."""
    shifts = -slant * _ROW_OFFSETS
    return np.asarray(stretch * columns + shifts[rows] - shifts.min())


def restore_line(ink_mask: InkMask, slant: float, stretch: float = 1) -> InkMask:
    """Decompress the outer rows of a normalized line, scale its width by `stretch`, and shear it by `slant`."""
    offsets = np.arange(math.floor(_ROW_OFFSETS[0]), math.ceil(_ROW_OFFSETS[-1]) + 1)
    shifts = -slant * _ROW_OFFSETS
    columns = np.arange(math.ceil(stretch * ink_mask.shape[1] + np.ptp(shifts)))
    x = (columns + shifts.min() + slant * offsets[:, None]) / stretch
    return remap(ink_mask, x, np.interp(offsets, _ROW_OFFSETS, np.arange(HEIGHT))[:, None])
