"""Measure the appearance of lines, and fit the `pen` and `augment` sections so that generated lines match real ones."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np

from handwriting.augment.augmenter import Augmenter
from handwriting.augment.config import MIN_CONTRAST, AugmentConfig, compute_luma
from handwriting.image.normalization import estimate_centerline, extract_ink, extract_writing
from handwriting.image.ops import HEIGHT, INK_THRESHOLD, find_ink_span, resize_to_height, to_grayscale
from handwriting.pen.config import PenConfig
from handwriting.pen.generator import Pen
from handwriting.types import ImageArray, InkMask
from handwriting.utils.config import BaseConfig, Bounds, get_field_limits

_CANDIDATE_SHEARS = np.linspace(-0.6, 1, 17)
_PALETTE_SIZE = 12
_DRIFT_THRESHOLD = 2.5  # above it, a baseline is visibly sloped or curved
_FULL_CONFIDENCE_LINE_COUNT = 30  # with fewer real lines, ranges are adjusted proportionally less
_HEIGHT_RANGE = (48, 128)
_MIN_TEXT_HEIGHT_PIXELS = 40  # below this, diacritics blur


class AppearanceFeatures(NamedTuple):
    """Statistics of one line image. `pitch`, `stroke_width` and `drift` are in units of the vertical extent."""

    vertical_extent: float  # mean distance of the ink from the center line, in image heights
    slant: float
    pitch: float  # width per character; NaN without a label
    stroke_width: float
    drift: float  # peak-to-peak range of the center line
    left_margin: float  # in image heights
    right_margin: float
    paper_color: np.ndarray  # (3,) RGB
    ink_color: np.ndarray


def measure_appearance(image: ImageArray, text: str, *, has_rules: bool = False) -> AppearanceFeatures | None:
    """Measure an RGB line image with the label `text`, which may be empty. Return None if it is blank.

    `has_rules` removes ruled lines and frames first, which is slow.
    """
    image = resize_to_height(image, HEIGHT)
    ink_mask = extract_ink(gray := to_grayscale(image))
    is_background = ink_mask < INK_THRESHOLD
    if has_rules:
        writing = extract_writing(gray)
        is_writing = cv2.dilate(writing, np.ones((3, 3), np.uint8)) > 0
        # The contrast curve of `writing` would bias the stroke width, so it only selects the pixels.
        ink_mask = extract_ink(np.where(is_writing, gray, cv2.dilate(gray, np.ones((9, 9), np.uint8))))
    left, right = find_ink_span(ink_mask, axis=1, threshold=2 * INK_THRESHOLD)
    is_solid_ink = ink_mask >= 200
    if right - left < HEIGHT / 8 or not is_solid_ink.any() or not is_background.any():
        return None
    center_line, extent = estimate_centerline(ink_mask[:, left:right])
    coverage = np.clip((ink_mask.astype(np.float32) - INK_THRESHOLD) / 128, 0, 1)
    perimeter = np.hypot(*(cv2.Sobel(coverage, -1, *order) for order in ((1, 0), (0, 1)))).sum() / 8
    extent = max(extent, 1)
    return AppearanceFeatures(
        vertical_extent=extent / HEIGHT,
        slant=_estimate_slant(ink_mask),
        pitch=(right - left) / len(text) / extent if text else math.nan,
        stroke_width=float(2 * coverage.sum() / perimeter / extent),
        drift=float(np.ptp(center_line) / extent),
        left_margin=left / HEIGHT,
        right_margin=(ink_mask.shape[1] - right) / HEIGHT,
        paper_color=np.median(image[is_background], axis=0),
        ink_color=np.percentile(image[is_solid_ink], 25, axis=0),
    )


def _estimate_slant(ink_mask: InkMask) -> float:
    """Return the shear that gives the most peaked column histogram, as a weighted mean of the candidates."""
    rows, columns = np.nonzero(ink_mask >= 2 * INK_THRESHOLD)
    sheared_columns = (columns + shear * (rows - HEIGHT) + HEIGHT + 0.5 for shear in _CANDIDATE_SHEARS)
    scores = np.array([np.square(np.bincount(x.astype(int))).sum() for x in sheared_columns], float)
    weights = ((scores - scores.min()) / (np.ptp(scores) + 1) + 1e-3) ** 4
    return float(weights @ _CANDIDATE_SHEARS / weights.sum())


def fit_appearance(
    real: Sequence[AppearanceFeatures],
    heights: Sequence[int],
    texts: Sequence[str],
    pen: PenConfig,
    augment: AugmentConfig,
) -> dict[str, Any]:
    """Return recipe overrides under which renderings of `texts` match the `real` features and image `heights`.

    Ranges are shifted or scaled, not narrowed, because unseen writers differ from the measured ones.
    """
    without_rules = {"rules": 0, "borders": 0, "backgrounds": (), "background_templates": ()}
    generated = _measure_generated_lines(Pen(pen), Augmenter(augment.model_copy(update=without_rules), HEIGHT), texts)
    if not (real and generated):
        return {}
    labeled = [line for line in real if not math.isnan(line.pitch)]

    def compute_confidence(lines: Sequence[AppearanceFeatures]) -> float:
        return min(1, len(lines) / _FULL_CONFIDENCE_LINE_COUNT)

    def compute_median(lines: Sequence[AppearanceFeatures], feature: str) -> float:
        return float(np.median([getattr(line, feature) for line in lines]))

    def compute_ratio(feature: str, lines: Sequence[AppearanceFeatures] = real) -> float:
        ratio = compute_median(lines, feature) / compute_median(generated, feature)
        return float(np.clip(ratio, 0.6, 1.6) ** compute_confidence(lines))

    height = int(np.clip(np.median(heights), *_HEIGHT_RANGE))
    slant_offset = compute_confidence(real) * (compute_median(real, "slant") - compute_median(generated, "slant"))
    fill = np.multiply(augment.fill, compute_ratio("vertical_extent"))
    margins = np.percentile([(line.left_margin, line.right_margin) for line in real], 90, axis=0)
    drift_fraction = np.mean([line.drift > _DRIFT_THRESHOLD for line in real])
    pen_ranges = {
        "slant": np.add(pen.slant, slant_offset),
        "stroke_width": np.multiply(pen.stroke_width, compute_ratio("stroke_width")),
    }
    if labeled:
        pen_ranges["letter_width"] = np.multiply(pen.letter_width, compute_ratio("pitch", labeled))
    return {
        "height": height,
        "pen": {key: _clip_range(bounds, PenConfig, key) for key, bounds in pen_ranges.items()},
        "augment": {
            "fill": _clip_range(np.clip(fill, _MIN_TEXT_HEIGHT_PIXELS / height, (0.95, 1)), AugmentConfig, "fill"),
            "drift": round(float(np.clip(1.5 * drift_fraction, 0.1, 0.8)), 2),
            "margins": np.clip(margins, 0.1, 8).round(1).tolist(),
            **_fit_colors(real),
        },
    }


def _measure_generated_lines(pen: Pen, augmenter: Augmenter, texts: Sequence[str]) -> list[AppearanceFeatures]:
    lines = (pen.render_line(text, seed) for seed, text in enumerate(texts) if pen.supports_text(text))
    features = (measure_appearance(augmenter.render_image(line, seed), line.text) for seed, line in enumerate(lines))
    return list(filter(None, features))


def _clip_range(bounds: np.ndarray, config_class: type[BaseConfig], key: str) -> Bounds:
    """Clip `bounds` to the limits of the field `key`, and round them."""
    low, high = np.clip(bounds, *get_field_limits(config_class, key)).round(2).tolist()
    return low, high


def _fit_colors(lines: Sequence[AppearanceFeatures]) -> dict[str, Any]:
    """Return color overrides from a subset of `lines`, with paper lightened and ink darkened to ensure contrast."""
    subset = [lines[index] for index in np.unique(np.linspace(0, len(lines) - 1, _PALETTE_SIZE).astype(int))]
    paper_colors = [line.paper_color + max(0, 160 - compute_luma(tuple(line.paper_color))) for line in subset]
    max_ink_luma = min(compute_luma(tuple(np.minimum(color, 255))) for color in paper_colors) - MIN_CONTRAST - 30
    ink_colors = [line.ink_color * min(1, max_ink_luma / (compute_luma(tuple(line.ink_color)) + 1)) for line in subset]
    white_fraction = np.mean([line.paper_color.min() >= 250 for line in lines])
    return {
        "papers": np.clip(paper_colors, 130, 255).astype(int).tolist(),
        "inks": np.array(ink_colors, int).tolist(),
        "tinted_paper": round(float(np.clip(1 - white_fraction, 0.2, 0.9)), 2),
        "coloured_ink": 0.8,
    }
