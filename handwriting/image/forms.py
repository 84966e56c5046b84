"""Isolates one line of writing in a crop from a form: removes frames, rules and adjacent lines, and crops the rest."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from handwriting.image.ops import HEIGHT, limit_height, remap, to_grayscale
from handwriting.image.rules import (
    Divider,
    Rule,
    find_box_sides,
    find_dividers,
    find_rules,
    find_ticks,
    render_dividers,
    render_rules,
    subtract_print,
)
from handwriting.types import ImageArray, InkMask

_MAX_WORKING_HEIGHT = 160
_MIN_WORKING_HEIGHT = 16
_MAX_WORKING_WIDTH = 32766  # the limit of cv2.remap
_MIN_STROKE_DARKNESS = 24
_INK_FRACTION = 0.25  # of the stroke darkness; a lighter pixel is background
_MIN_CLUTTER_FRACTION = 0.03  # of all ink; with less, an image without rules is not changed
_MAX_CELL_SIDE_COUNT = 5  # more dividers are a comb of full height, which has no ticks
_MAX_ADJACENT_CELL_FRACTION = 0.2  # of all ink; more ink beyond a vertical line is part of the same text
_MIN_FILL = 0.45  # of the image height; smaller writing is cropped even without rules

# These are in units of `_TextBand.deviation`.
_CORE_RADIUS = 1.5  # every letter has ink within this distance of the centerline
_MAX_MARK_DISTANCE = 5.5
_LINE_HEIGHT = 7.5
_MAX_STEM_HEIGHT = 6.5


class _TextBand(NamedTuple):
    """The position of the main line of writing."""

    rows: np.ndarray  # (width,) its straight centerline
    deviation: float  # the mean distance of its strokes from the centerline

    def measure_offset(self, rule: Rule) -> float:
        """Return the distance of `rule` below the centerline, in units of `deviation`."""
        return float((rule.rows - self.rows)[rule.left : rule.right].mean()) / self.deviation


def _measure_darkness(gray: ImageArray) -> tuple[InkMask, float]:
    """Return the fraction of the local paper brightness that each pixel absorbs, and the level of the noise in it."""
    size = min(len(gray) // 4, 24) | 1  # wider than any stroke
    paper = cv2.morphologyEx(gray, cv2.MORPH_CLOSE, np.ones((size, size), np.uint8))
    # The lower bound keeps the noise of dark surroundings, such as a desk, from being amplified.
    darkness = cv2.divide(paper - gray, cv2.max(paper, 0.6 * float(paper[::4, ::4].mean()) + 1), scale=255)
    noise_level = float(np.median(darkness[::3, ::5]))
    return np.asarray(cv2.subtract(darkness, np.full_like(darkness, round(noise_level))), np.uint8), noise_level


def _measure_stroke_darkness(darkness: InkMask, noise_level: float) -> float:
    """Return the darkness of the darker strokes, regardless of how many columns are blank."""
    peaks = darkness.max(axis=0)
    peaks = peaks[peaks > max(_MIN_STROKE_DARKNESS, 2 * noise_level)]
    return float(np.percentile(peaks, 75)) if peaks.size else max(_MIN_STROKE_DARKNESS, 8 * noise_level)


def _locate_text(is_ink: np.ndarray, slope: float) -> _TextBand | None:
    """Find the densest line of writing, preferring the middle of the image. `slope` is the initial estimate."""
    height, width = is_ink.shape
    # Only the left edges of strokes count, so that horizontal lines and dark borders have no weight.
    y, x = np.divmod(np.flatnonzero(is_ink[:, 1:] & ~is_ink[:, :-1]), width - 1)
    if len(y) < 16:
        return None
    mean_x = x.mean()
    levels = (y - slope * (x - width / 2)).clip(0, height - 1)
    counts = np.bincount(levels.astype(int), minlength=height).astype(np.float32)
    density = cv2.GaussianBlur(counts[:, None], (0, 0), max(4, height / 24), borderType=cv2.BORDER_CONSTANT).ravel()
    peak = int((density * np.sin(np.linspace(0.1, np.pi - 0.1, height))).argmax())
    # The line ends where the density rises again from a low value.
    extents = []
    for side in (density[peak::-1], density[peak:]):
        minimum = np.minimum.accumulate(side)
        is_next_line = (minimum < 0.5 * side[0]) & (side > minimum + 0.04 * side[0]) | (side < 0.01 * side[0])
        extents.append(side[: is_next_line.argmax() + 1].argmin() if is_next_line.any() else height)
    is_selected = (levels >= peak - extents[0]) & (levels <= peak + extents[1])
    if not is_selected.any():
        return None
    x, levels = x[is_selected] - mean_x, levels[is_selected]
    centered_x = x - x.mean()
    # The ridge term suppresses the slope of a short line, where it would come from the letter shapes.
    residual_slope = (centered_x * levels).mean() / (centered_x.var() + levels.var() * 25 + 1)
    deviation = np.abs(levels - levels.mean() - residual_slope * centered_x).mean()
    columns = np.arange(width)
    rows = levels.mean() + slope * (columns - width / 2) + residual_slope * (columns - mean_x - x.mean())
    return _TextBand(rows, max(float(deviation), 2))


def _exclude_vertical_runs(is_ink: np.ndarray, rules: Sequence[Rule]) -> np.ndarray:
    """Remove what may be the sides of boxes, which would make the writing seem as tall as its frame."""
    length = int(0.7 * np.ptp([rule.rows.mean() for rule in rules])) | 1 if rules else 0
    if length < HEIGHT / 3:
        return is_ink
    widened = cv2.dilate(is_ink.view(np.uint8), np.ones((1, 2), np.uint8))  # a side may be tilted
    runs = cv2.morphologyEx(widened, cv2.MORPH_OPEN, np.ones((length, 1), np.uint8))
    remainder = is_ink & (cv2.dilate(runs, np.ones((1, 3), np.uint8)) == 0)
    return np.asarray(remainder) if np.count_nonzero(remainder) > 4 * length else is_ink


def _find_enclosing_rules(rules: Sequence[Rule], band: _TextBand) -> tuple[Rule | None, Rule | None]:
    """Return the nearest rules above and below the middle zone of the writing."""
    above = [rule for rule in rules if band.measure_offset(rule) < -_CORE_RADIUS]
    below = [rule for rule in rules if band.measure_offset(rule) > _CORE_RADIUS]
    return max(above, key=band.measure_offset, default=None), min(below, key=band.measure_offset, default=None)


def _find_vertical_lines(darkness: InkMask, rules: Sequence[Rule], band: _TextBand, threshold: float) -> list[Divider]:
    above, below = _find_enclosing_rules(rules, band)
    dividers = find_dividers(darkness, above, below, threshold, _MAX_STEM_HEIGHT * band.deviation)
    if len(dividers) <= _MAX_CELL_SIDE_COUNT:
        for rule in rules:
            dividers += find_ticks(darkness, rule, -1 if band.measure_offset(rule) > 0 else 1, threshold)
    return dividers


def _find_clutter(
    is_ink: np.ndarray, band: _TextBand, rules: Sequence[Rule], dividers: Sequence[Divider]
) -> tuple[np.ndarray, np.ndarray]:
    """Return masks of the ink that does not belong to the line in `band`, and of the ink that does."""
    height, width = is_ink.shape
    count, labels = cv2.connectedComponents(is_ink.view(np.uint8))
    y, x = np.divmod(np.flatnonzero(is_ink), width)
    owners = labels[y, x].astype(np.intp)
    areas = np.bincount(owners, minlength=count)

    def compute_fraction(is_selected: np.ndarray) -> np.ndarray:
        return np.asarray(np.bincount(owners[is_selected], minlength=count) / areas.clip(1))

    offsets = (y - band.rows[x]) / band.deviation
    is_core = np.abs(offsets) < _CORE_RADIUS
    is_letter = compute_fraction(is_core) > 0
    # A word may have no tall letters, and so a small deviation, while its marks are as far away as in a line.
    offsets /= np.interp(np.ptp(x[is_core]) / band.deviation if is_core.any() else 0, (20, 50), (2, 1))
    # A mark that a tight crop cuts off is not clutter.
    is_foreign = compute_fraction(((y == 0) | (y == height - 1)) & (np.abs(offsets) > _LINE_HEIGHT / 2)) > 0
    is_foreign |= compute_fraction(np.abs(offsets) > _MAX_MARK_DISTANCE) > 0.3
    is_outside = np.zeros(len(y), bool)
    for rule in rules:
        if not -3 < (offset := band.measure_offset(rule)) < 2.4:  # a nearer rule has the line's own marks beyond it
            is_outside |= np.sign(offset) * (y - rule.rows[x]) > 0
    is_clutter = (is_foreign | (compute_fraction(is_outside) > 0.7)) & ~is_letter
    if height > _LINE_HEIGHT * band.deviation:  # the edge of a table column or of the sheet
        is_clutter |= (compute_fraction(y == 0) * compute_fraction(y == height - 1) > 0) & (areas < 5 * height)

    above, below = _find_enclosing_rules(rules, band)
    for side in find_box_sides(above, below):  # dashed sides and corners
        distances = (x - side) * (1 if side < width / 2 else -1)
        if np.mean(distances < 0) < _MAX_ADJACENT_CELL_FRACTION:
            is_clutter |= compute_fraction((distances < 6) & (distances > -2.5 * band.deviation)) > 0.9
    if below and np.mean((x < below.left - 4) | (x > below.right + 4)) < 0.02:  # the upturned ends of an underline
        is_clutter |= compute_fraction((np.abs(x - below.left) < 5) | (np.abs(x - below.right) < 5)) == 1
    for divider in dividers:  # the writing of an adjacent cell, which the crop cuts off
        column = divider.columns.mean()
        is_beyond = x < column if column < width / 2 else x > column
        is_cut_off = ((x[is_beyond] == 0) | (x[is_beyond] == width - 1)).any()
        is_near_border = min(column, width - column) < _LINE_HEIGHT * band.deviation
        if is_cut_off and is_near_border and is_beyond.mean() < _MAX_ADJACENT_CELL_FRACTION:
            is_clutter |= compute_fraction(is_beyond) > 0.9

    # Dust and remains of printed lines are small, and far before the first letter or after the last.
    is_large = (areas > 0.35 * band.deviation**2) & is_letter & ~is_clutter
    columns, reach = x[is_large[owners]], 4 * band.deviation
    is_clutter |= (
        compute_fraction((x > columns.min(initial=2 * width) - reach) & (x < columns.max(initial=0) + reach)) == 0
    )
    clutter = np.zeros_like(is_ink)
    clutter[y, x] = is_clutter[owners] | is_outside & (np.abs(offsets) > _LINE_HEIGHT / 2 + 0.5)
    return clutter, is_ink & ~clutter


def _crop_to_writing(darkness: InkMask, is_writing: np.ndarray, band: _TextBand) -> InkMask:
    """Remove the slope of `band`, and crop to the writing with the margins of a typical line image."""
    y, x = np.divmod(np.flatnonzero(is_writing), is_writing.shape[1])
    margin = int(1.5 * band.deviation)
    columns = np.arange(max(0, x.min() - margin), min(len(band.rows), x.max() + margin))
    drift = band.rows - band.rows[columns].mean()
    if np.ptp(drift[columns]) < band.deviation:  # not worth the blur of an interpolation
        drift = np.zeros_like(drift)
    top, bottom = (y - drift[x]).min(), (y - drift[x]).max()
    # A small image keeps its height, as it would without a frame, because that sets the scale for some recognizers.
    height = len(darkness) if len(darkness) <= HEIGHT else _LINE_HEIGHT * band.deviation
    padding = max(2, (height - 1 - (bottom - top)) / 2)
    rows = np.arange(round(top - padding), round(bottom + padding) + 1)
    return remap(darkness, columns, rows[:, None] + drift[columns])


def isolate_writing(image: ImageArray) -> ImageArray:
    """Return the main line of writing in a gray or RGB `image`, cropped and redrawn on uniform paper.

    An image without printed lines, adjacent writing or large vertical margins is returned unchanged.
    """
    small = limit_height(image, _MAX_WORKING_HEIGHT)
    height, width = small.shape[:2]
    if min(height, width) < _MIN_WORKING_HEIGHT or width > _MAX_WORKING_WIDTH:
        return image
    darkness, noise_level = _measure_darkness(to_grayscale(small))
    stroke_darkness = _measure_stroke_darkness(darkness, noise_level)
    rules = find_rules(darkness, max(0.2 * stroke_darkness, 1.5 * noise_level))
    slope = float(np.median([rule.slope for rule in rules])) if rules else 0
    printed, unruled = np.zeros_like(darkness), darkness
    if rules:
        printed = render_rules(darkness, rules)
        unruled = np.where(cv2.dilate(printed, np.ones((3, 3), np.uint8)) > darkness // 4, 0, darkness)
        stroke_darkness = _measure_stroke_darkness(unruled, noise_level)
    threshold = max(_INK_FRACTION * stroke_darkness, 1.5 * noise_level)
    is_cut_off = (darkness[[0, -1]] > threshold).any()
    if not (rules or is_cut_off or height > HEIGHT):
        return image
    band = _locate_text(_exclude_vertical_runs(unruled > threshold, rules), slope)

    writing, dividers = darkness, []
    if band and rules:
        line_threshold = max(0.7 * threshold, 1.5 * noise_level)
        dividers = _find_vertical_lines(darkness, rules, band, line_threshold)
        if dividers:
            printed = np.maximum(printed, render_dividers(darkness, dividers))
        writing = subtract_print(darkness, printed, stroke_darkness, max(rule.thickness for rule in rules))
        band = _locate_text(writing > threshold, slope)
    is_writing = np.zeros_like(darkness, bool)
    if band:
        clutter, is_writing = _find_clutter(writing > threshold, band, rules, dividers)
    if not (band and is_writing.any()):
        return np.full_like(small, np.median(small, axis=(0, 1))) if rules else image
    has_clutter = clutter[[0, -1]].any() and clutter.sum() > _MIN_CLUTTER_FRACTION * is_writing.sum()
    has_margins = height > HEIGHT and _LINE_HEIGHT * band.deviation < _MIN_FILL * height
    if not (rules or has_clutter or has_margins):
        return image

    kernel = np.ones((5, 5), np.uint8)
    is_erased = cv2.dilate(clutter.view(np.uint8), kernel) > cv2.dilate(is_writing.view(np.uint8), kernel[:3, :3])
    cropped = _crop_to_writing(np.where(is_erased, 0, writing), is_writing, band)
    is_stroke = is_writing & (writing >= np.median(writing[is_writing]))
    paper_color = np.median(small[::3, ::5], axis=(0, 1))
    absorption = (paper_color - np.median(small[is_stroke], axis=0)).clip(1)
    absorption *= paper_color.mean() / absorption.mean() / 255
    palette = paper_color - np.multiply.outer(np.arange(256), absorption)
    return np.asarray(palette.round().clip(0, 255).astype(np.uint8)[cropped])
