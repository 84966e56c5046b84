"""Draws a line's paper, rules and frame from a `BackgroundTemplate`.

Nothing that is drawn may change a label. So dark rules stay clear of the text, and dashed ones below it. Any other
rule is drawn solid and faint, and is longer than any stroke.
"""

import math
from functools import cache
from typing import NamedTuple

import cv2
import numpy as np

from handwriting.augment.config import MIN_CONTRAST, AugmentConfig, BackgroundTemplate, RuleConfig, compute_luma
from handwriting.augment.transforms import apply_colors, sample_ink_color
from handwriting.types import ImageArray, InkMask
from handwriting.utils.rng import choose_random, create_rng, sample_uniform

COARSE_GRAIN_SIGMA = 2.5  # in pixels

_MIN_PAPER_LUMA = 160
_MIN_INK_CONTRAST = MIN_CONTRAST + 20  # shading and grain take some of it
_FAINT_DARKNESS = 0.15  # a solid rule up to this may cross the text
_MAX_CROSSING_DARKNESS = 0.22  # as a fraction of the ink's darkness
# Dark rules within this distance of the top or bottom bound the text. On ruled paper, more rules cross it.
_OUTER_ZONE = 0.38
_RULED_PAPER_OUTER_ZONE = 0.25
_MIN_TEXT_HEIGHT = 0.625  # 40 of 64 pixels; below this, diacritics blur
_CLEARANCE_PIXELS = 2
_SIDE_CLEARANCE = 0.12  # in image heights; closer to the text, a side would resemble a letter's stem
_MIN_DIVIDER_SPACING = 0.2
_GRAIN_TABLE_SHAPE = (384, 3072)
_GRAIN_TABLE_STD = 60
_UNIT_GAIN = 180  # the strongest shading and grain then stay within 8 bits


class TextArea(NamedTuple):
    """The half-open range of rows that the text may occupy, and its left and right margins in pixels."""

    top: int
    bottom: int
    margins: tuple[int, int] | None = None


class Background(NamedTuple):
    """A template laid out for one line."""

    template: BackgroundTemplate
    text_area: TextArea
    rule_rows: list[float]  # the center of each horizontal rule


def sample_margins(config: AugmentConfig, height: int, rng: np.random.Generator) -> np.ndarray:
    """Return the left and right margins in pixels, for a line without measured ones."""
    return np.asarray(2 + height * np.array(config.margins) * rng.random(2) ** 2)


def _compute_darkness(rule: RuleConfig) -> float:
    return 1 - compute_luma(rule.color) / 255


def _compute_half_extent(rule: RuleConfig, height: int) -> float:
    """Return how far a horizontal rule reaches above and below its center, in pixels."""
    return (rule.thickness + abs(rule.rise)) * height / 2 + 0.5


def sample_background(config: AugmentConfig, height: int, rng: np.random.Generator) -> Background | None:
    """Choose and lay out a template, or return None. Without templates, nothing is drawn from `rng`."""
    if not config.background_templates or rng.random() >= config.background_share:
        return None
    template = choose_random(rng, config.background_templates)
    offset = sample_uniform(rng, -0.02, 0.02)
    rows = [min(max(rule.position + offset, 0), 1) * height for rule in template.rules]
    top, bottom = 1.0, height - 1.0
    zone = _OUTER_ZONE if len(rows) <= 2 else _RULED_PAPER_OUTER_ZONE
    for rule, row in zip(template.rules, rows, strict=True):
        if rule.dash or _compute_darkness(rule) > _FAINT_DARKNESS:
            reach = _compute_half_extent(rule, height) + _CLEARANCE_PIXELS
            if rule.position < zone:
                top = max(top, row + reach)
            elif rule.position > 1 - zone:
                bottom = min(bottom, row - reach)
    if (deficit := _MIN_TEXT_HEIGHT * height - (bottom - top)) > 0:  # move the rules outward
        top_shift = deficit * (top - 1) / (top - 1 + height - 1 - bottom)
        rows = [row - top_shift if row < top else row + deficit - top_shift if row > bottom else row for row in rows]
        top, bottom = top - top_shift, bottom + deficit - top_shift

    margins = sample_margins(config, height, rng)
    if template.margins:
        margins = 2 + height * np.array(template.margins) * rng.uniform(0.7, 1.3, 2)
    left, right = (
        math.ceil(max(margin, (side.position + side.thickness + _SIDE_CLEARANCE) * height if side else 0))
        for margin, side in zip(margins.tolist(), (template.left_side, template.right_side), strict=True)
    )
    return Background(template, TextArea(math.ceil(top), math.floor(bottom), (left, right)), rows)


def draw_background(
    ink_mask: InkMask, rng: np.random.Generator, background: Background, config: AugmentConfig
) -> ImageArray:
    """Return an RGB image of `ink_mask` on `background`. Dark paper is lightened, and pale ink darkened."""
    template = background.template
    paper_color = np.array(template.paper, float)
    if min(template.paper) < 250:  # scanners clip white paper
        paper_color += sample_uniform(rng, -6, 6)
    paper_color = np.minimum(paper_color + max(0, _MIN_PAPER_LUMA - compute_luma(tuple(paper_color))), 255)
    paper_luma, ink_color = compute_luma(tuple(paper_color)), sample_ink_color(config, rng).clip(1)
    ink_color *= min(1, (paper_luma - _MIN_INK_CONTRAST) / compute_luma(tuple(ink_color)))
    image = apply_colors(ink_mask, paper_color, ink_color, rng)
    ink_darkness = 1 - compute_luma(tuple(ink_color)) / paper_luma
    _draw_rules(image, background, _MAX_CROSSING_DARKNESS * ink_darkness, rng)
    return _add_texture(image, template, paper_luma, rng)


def _darken_region(region: ImageArray, coverage: np.ndarray, rule: RuleConfig, max_darkness: float = 1) -> None:
    """Multiply `region` in place by the rule's color. `coverage` has the size of `region`, or of one of its rows."""
    if region.size:
        scale = min(1, max_darkness / (_compute_darkness(rule) + 1e-6))
        coverage = np.atleast_2d(coverage)
        gain = cv2.merge([cv2.convertScaleAbs(coverage, alpha=scale * (value - 255), beta=255) for value in rule.color])
        cv2.multiply(region, cv2.repeat(gain, len(region) // len(gain), 1), region, scale=1 / 255)


def _compute_coverage(distances: np.ndarray, thickness: float) -> np.ndarray:
    """Return the anti-aliased coverage of pixels at `distances` from the center of a line."""
    coverage = thickness / 2 + 0.5 - np.abs(distances)
    return np.asarray(coverage.clip(0, min(1, thickness), out=coverage))


def _draw_rules(image: ImageArray, background: Background, max_darkness: float, rng: np.random.Generator) -> None:
    """Draw the rules, sides and dividers in place. Those that cross the text area are limited to `max_darkness`."""
    (template, area, rows), (height, width) = background, image.shape[:2]
    left = round(template.left_side.position * height) if template.left_side else 0
    right = width - (round(template.right_side.position * height) if template.right_side else 0)
    x, y = np.arange(width, dtype=np.float32) + 0.5, np.arange(height, dtype=np.float32)[:, None] + 0.5
    for rule, row in zip(template.rules, rows, strict=True):
        reach = _compute_half_extent(rule, height)
        band = slice(max(0, math.floor(row - reach)), max(0, math.ceil(row + reach)))
        centers = row - rule.rise * height * (x[left:right] / width - 0.5)
        coverage = _compute_coverage(y[band] - centers, rule.thickness * height)
        is_below_text = row - reach >= area.bottom
        is_clear = is_below_text or (row + reach <= area.top and not rule.dash)  # dots above would resemble accents
        if rule.dash and is_below_text:
            period = rule.dash[0] * height
            coverage *= _compute_coverage(
                (x[left:right] + period * rng.random()) % period - period / 2, rule.dash[1] * period
            )
        _darken_region(image[band, left:right], coverage, rule, 1 if is_clear else max_darkness)

    # Vertical lines end at the rules that enclose the text, or else span the image.
    above, below = [row for row in rows if row < area.top], [row for row in rows if row > area.bottom]
    is_enclosed = above and below and len(above) + len(below) == len(rows)
    span = slice(max(0, round(min(above))), round(max(below))) if is_enclosed else slice(None)
    for side, column in ((template.left_side, left), (template.right_side, right)):
        if side:
            thickness = side.thickness * height
            band = slice(max(0, math.floor(column - thickness)), math.ceil(column + thickness))
            _darken_region(image[span, band], _compute_coverage(x[band] - column, thickness), side)
    if dividers := template.dividers:
        spacing = max(dividers.position, _MIN_DIVIDER_SPACING) * height
        distances = (x[left:right] - left + spacing / 2) % spacing - spacing / 2
        coverage = _compute_coverage(distances, dividers.thickness * height)
        _darken_region(image[span, left:right], coverage, dividers, max_darkness)


@cache
def _build_grain_tables() -> list[np.ndarray]:
    """Return fine and coarse 8-bit noise around 128. It is clipped, so that no spot stands out."""
    layers = create_rng(0, "grain").standard_normal((2, *_GRAIN_TABLE_SHAPE), np.float32)
    blurred = (cv2.GaussianBlur(x, (0, 0), sigma) for x, sigma in zip(layers, (0.6, COARSE_GRAIN_SIGMA), strict=True))
    return [(128.5 + _GRAIN_TABLE_STD * np.clip(layer / layer.std(), -2, 2)).astype(np.uint8) for layer in blurred]


def _sample_grain(table: np.ndarray, height: int, width: int, rng: np.random.Generator) -> np.ndarray:
    if width > table.shape[1]:
        table = np.tile(table, (1, -(-width // table.shape[1])))
    top, left = (
        int(rng.random() * (limit - size + 1)) for limit, size in zip(table.shape, (height, width), strict=True)
    )
    return table[top : top + height, left : left + width]


def _add_texture(image: ImageArray, template: BackgroundTemplate, luma: float, rng: np.random.Generator) -> ImageArray:
    """Multiply `image` by the template's shading and by new grain of its strength."""
    if not any((*template.shading, *template.grain)):
        return image
    height, width = image.shape[:2]
    fine, coarse = (_sample_grain(table, height, width, rng) for table in _build_grain_tables())
    fine_weight, coarse_weight = (_UNIT_GAIN * grain / luma / _GRAIN_TABLE_STD for grain in template.grain)
    x_shading, y_shading = (_UNIT_GAIN * shading for shading in template.shading)
    # Each ramp starts at 0, so that it can be added in 8 bits.
    offset = _UNIT_GAIN - 128 * (fine_weight + coarse_weight) - (abs(x_shading) + abs(y_shading)) / 2
    gain = np.asarray(cv2.addWeighted(fine, fine_weight, coarse, coarse_weight, offset), np.uint8)
    if x_shading:
        gain += _create_ramp(width, x_shading)
    if y_shading:
        gain += _create_ramp(height, y_shading)[:, None]
    return np.asarray(cv2.multiply(image, cv2.cvtColor(gain, cv2.COLOR_GRAY2RGB), image, 1 / _UNIT_GAIN), np.uint8)


def _create_ramp(length: int, change: float) -> np.ndarray:
    return (np.arange(length) * (change / length) + (0.5 - min(change, 0))).astype(np.uint8)
