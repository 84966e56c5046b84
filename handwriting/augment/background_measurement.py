"""Measures the paper, rules and frame of a line crop or a blank form.

An image is reduced to the few numbers of a `BackgroundTemplate`. No pixel is kept, so neither writing nor print can
reappear in a generated line.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from handwriting.augment.background import COARSE_GRAIN_SIGMA
from handwriting.augment.config import (
    MAX_GRAIN,
    MAX_RULE_RISE,
    MAX_RULE_THICKNESS,
    MAX_SHADING,
    MAX_SIDE_OFFSET,
    MAX_TEMPLATE_MARGIN,
    AugmentConfig,
    BackgroundTemplate,
    RuleConfig,
)
from handwriting.image.io import MAX_PAGE_MEGAPIXELS, is_image_name, open_image
from handwriting.image.ops import HEIGHT, resize, resize_to_height, to_grayscale
from handwriting.types import ImageArray
from handwriting.utils.cache import fetch_local_path
from handwriting.utils.errors import UserError
from handwriting.utils.storage import StoragePath, list_files

_MIN_RULE_DARKNESS = 0.03
_BLOCK_WIDTH = 12  # averaging this many columns closes the gaps of a dotted rule
_RISES = np.array(sorted(np.arange(-24, 25, 1.5), key=abs))  # candidates, in pixels over the whole width
_SIDE_SHIFTS = (0, -2, 2, -4, 4)  # candidates, in pixels over a side's length
_DASH_PERIOD_RANGE = (3, 24)  # in pixels
_MIN_DASH_PROMINENCE = 6  # of the spectrum's peak over its median
_MIN_DIVIDER_COUNT = 4

_MIN_LINE_ASPECT_RATIO = 3  # a narrower image is a page
_PAGE_SIZE = 1536  # of the longer side; a field of 12 mm on A4 paper is then about HEIGHT pixels high
_MAX_FIELDS_PER_PAGE = 15
_MAX_TEMPLATES_PER_PAGE = 6
_MAX_IMAGE_COUNT = 100


def _compute_darkness(gray: np.ndarray) -> np.ndarray:
    """Return the fraction of the paper's brightness that each pixel absorbs. Wide dark areas count as paper."""
    paper = cv2.morphologyEx(cv2.blur(gray, (3, 3)), cv2.MORPH_CLOSE, np.ones((17, 17), np.uint8))
    darkness = 1 - gray.astype(np.float32) / np.maximum(paper, 1)
    return np.asarray(darkness - np.median(darkness[::2, ::2]), np.float32)


def _sample_band(darkness: np.ndarray, path: np.ndarray, radius: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the darkness within `radius` rows of the row `path[column]`, and the row indices of those pixels."""
    rows = np.round(path).astype(int) + np.arange(-radius, radius + 1)[:, None]
    is_inside, rows = (rows >= 0) & (rows < len(darkness)), rows.clip(0, len(darkness) - 1)
    return np.where(is_inside, darkness[rows, np.arange(len(path))], 0).clip(0), rows


def _is_printed_line(profile: np.ndarray) -> bool:
    """Return whether the darkness along a line is continuous or periodic, unlike that along a row of letters."""
    is_dark = profile > 0.4 * np.median(profile)
    start, end = np.percentile(np.flatnonzero(is_dark), (1, 99)).astype(int) if is_dark.any() else (0, 0)
    is_continuous = np.median(profile) > _MIN_RULE_DARKNESS and is_dark[start : end + 1].mean() > 0.93
    return bool(is_continuous or _find_dash_period(profile))


def _find_rule_paths(darkness: np.ndarray) -> list[np.ndarray]:
    """Return the (width,) rows of each thin, straight line that spans at least three quarters of the width."""
    height, width = darkness.shape
    if width < 1.5 * height:  # a stroke could span it
        return []
    blocks = cv2.resize(darkness, (width // _BLOCK_WIDTH, height), interpolation=cv2.INTER_AREA)
    padding = int(_RISES.max())
    blocks = np.pad(blocks, ((padding, padding), (0, 0)))
    ridges = cv2.morphologyEx(blocks, cv2.MORPH_TOPHAT, np.ones((7, 1), np.uint8))
    rises = _RISES[np.abs(_RISES) <= 0.04 * width]
    shifts = np.round(rises[:, None] * np.linspace(0.5, -0.5, blocks.shape[1])).astype(int)
    indices = padding + np.arange(height)[:, None] + shifts[:, None], np.arange(blocks.shape[1])
    widened = cv2.dilate(ridges, np.ones((3, 1), np.uint8))[indices]  # (rises, height, blocks); a rule may bend
    widened.sort(axis=2)
    low, high = widened[..., blocks.shape[1] // 4], widened[..., int(0.7 * blocks.shape[1])]
    # Along writing, the response varies much more than along a rule.
    is_rule = (low > _MIN_RULE_DARKNESS) & (low > 0.55 * high)
    scores = np.where(is_rule, np.minimum(ridges[indices], high[..., None]).mean(axis=2), 0)
    paths = []
    while scores.max() > 0:
        rise_index, row = np.unravel_index(scores.argmax(), scores.shape)
        path = row + rises[rise_index] * np.linspace(0.5, -0.5, width)
        if _is_printed_line(_sample_band(darkness, path, 2)[0].max(axis=0)):
            paths.append(path)
        scores[np.abs(np.arange(height) - row) <= 5 + np.abs(rises - rises[rise_index])[:, None] / 2] = 0
    return sorted(paths, key=np.mean)


def _find_dash_period(profile: np.ndarray) -> float | None:
    """Return the period in pixels of a dotted or dashed rule with the darkness `profile`, or None if it is solid."""
    low, high = np.percentile(profile, (20, 75))
    spectrum = np.abs(np.fft.rfft(np.minimum(profile, high) - np.minimum(profile, high).mean()))
    periods = len(profile) / np.arange(1, len(spectrum))
    is_candidate = (periods >= _DASH_PERIOD_RANGE[0]) & (periods <= _DASH_PERIOD_RANGE[1])
    amplitudes = spectrum[1:][is_candidate]
    is_dashed = low < 0.5 * high and amplitudes.max() > _MIN_DASH_PROMINENCE * np.median(amplitudes)
    return float(periods[is_candidate][amplitudes.argmax()]) if is_dashed else None


def _measure_rule(
    darkness: np.ndarray, transmittance: np.ndarray, path: np.ndarray, position: float, *, is_horizontal: bool
) -> RuleConfig:
    """Measure the line at the row `path[column]`. Percentiles along it ignore the strokes that cross it."""
    (band, rows), columns = _sample_band(darkness, path, 3), np.arange(len(path))
    profile = band.max(axis=0)
    period = _find_dash_period(profile) if is_horizontal else None
    low, high = np.percentile(profile, (75, 90) if period else (30, 60), method="nearest")
    is_typical = (profile >= low) & (profile <= high)
    color = np.median(transmittance[rows[band.argmax(axis=0), columns], columns][is_typical], axis=0)
    thickness = np.median(np.where(band > 0.2 * profile, band, 0).sum(axis=0)[is_typical]) / max(high, 1e-3)
    filled_fraction = np.clip(np.minimum(profile, high).mean() / max(high, 1e-3), 0.2, 0.8)
    rise = (path[0] - path[-1]) / HEIGHT if is_horizontal else 0
    return RuleConfig(
        position=round(min(position / HEIGHT, MAX_SIDE_OFFSET), 3),
        thickness=_round_within(thickness / HEIGHT, 1 / HEIGHT, MAX_RULE_THICKNESS),
        color=(255 * color).clip(0, 255).astype(int).tolist(),
        rise=_round_within(rise, -MAX_RULE_RISE, MAX_RULE_RISE),
        dash=(round(period / HEIGHT, 3), round(float(filled_fraction), 2)) if period else None,
    )


def _round_within(value: float, low: float, high: float, digits: int = 3) -> float:
    return round(float(np.clip(value, low, high)), digits)


def _find_vertical_paths(darkness: np.ndarray, rule_paths: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Return the (HEIGHT,) columns of each line that joins the outermost rules, or else spans the image."""
    height, width = darkness.shape
    top, bottom = np.zeros(width), np.full(width, height - 1)
    if rule_paths and np.mean(rule_paths[-1] - rule_paths[0]) > 0.4 * height:
        top, bottom = rule_paths[0], rule_paths[-1]
    fractions = np.linspace(0, 1, 32)[:, None]
    rows = np.round(top + fractions * (bottom - top)).astype(int).clip(0, height - 1)
    ridges = cv2.morphologyEx(np.pad(darkness, ((0, 0), (8, 8))), cv2.MORPH_TOPHAT, np.ones((1, 9), np.uint8))
    widened = cv2.dilate(np.maximum(ridges, 0), np.ones((1, 3), np.uint8))
    # Rectified, so that each candidate shift is a set of slices.
    widened, ridges = (np.take_along_axis(x, np.pad(rows, ((0, 0), (8, 8)), "edge"), 0) for x in (widened, ridges))
    starts = 8 + np.round(np.outer(_SIDE_SHIFTS, fractions - 0.5)).astype(int)
    widened, ridges = (sliding_window_view(x, width, axis=1)[np.arange(len(rows)), starts] for x in (widened, ridges))
    # The ends are skipped, because a rule hides the ridge there.
    samples = np.sort(widened[:, 2:-2], axis=1)  # (shifts, 28, width)
    low, middle = samples[:, 3], samples[:, 14]
    is_line = (low > 2 * _MIN_RULE_DARKNESS) & (low > 0.6 * middle)
    scores = np.where(is_line, ridges.mean(axis=1), 0)
    paths = []
    while scores.max() > 0:
        shift_index, column = np.unravel_index(scores.argmax(), scores.shape)
        paths.append(column + _SIDE_SHIFTS[shift_index] * np.linspace(-0.5, 0.5, height))
        scores[:, max(0, int(column) - 6) : column + 7] = 0
    return sorted(paths, key=np.mean)


def _find_divider_spacing(columns: Sequence[float], width: int) -> float | None:
    """Return the spacing of `columns` if they are regular and cover at least half of `width`."""
    if len(columns) < _MIN_DIVIDER_COUNT:
        return None
    spacing = float(np.median(gaps := np.diff(columns)))
    is_regular = np.abs(gaps - spacing) <= 2 + 0.05 * spacing
    return spacing if is_regular.mean() >= 0.6 and gaps[is_regular].sum() >= 0.4 * width else None


def _measure_paper(image: ImageArray, darkness: np.ndarray) -> BackgroundTemplate:
    """Return a template with the color, shading and grain of the pixels that are not near anything dark."""
    is_dark = cv2.blur(darkness, (2, 2)) > 0.07
    is_paper = cv2.dilate(is_dark.astype(np.uint8), np.ones((7, 7), np.uint8)) == 0
    gray = to_grayscale(image).astype(np.float32)
    is_paper &= gray > 0.7 * np.median(gray)  # not the table that the paper lies on
    weights = is_paper.astype(np.float32)
    is_paper &= np.arange(is_paper.size).reshape(is_paper.shape) % 7 == 0  # a sample suffices for the statistics
    if np.count_nonzero(is_paper) < 20:
        return BackgroundTemplate(paper=np.percentile(image, 75, axis=(0, 1)).astype(int).tolist())
    fine, coarse = (
        cv2.GaussianBlur(gray * weights, (0, 0), sigma)[is_paper] / cv2.GaussianBlur(weights, (0, 0), sigma)[is_paper]
        for sigma in (COARSE_GRAIN_SIGMA / 2, 3 * COARSE_GRAIN_SIGMA)
    )
    grain = [1.48 * np.median(np.abs(residual)) for residual in (gray[is_paper] - fine, fine - coarse)]
    y, x = np.array(np.nonzero(is_paper)) / np.array(gray.shape)[:, None]
    design = np.column_stack([x - x.mean(), y - y.mean()])
    # The ridge term suppresses a gradient that only a small area supports.
    shading = np.linalg.solve(design.T @ design + 0.005 * len(x) * np.eye(2), design.T @ coarse) / max(coarse.mean(), 1)
    return BackgroundTemplate(
        paper=np.median(image[is_paper], axis=0).astype(int).tolist(),
        shading=[_round_within(value, -MAX_SHADING, MAX_SHADING, 2) for value in shading],
        grain=[_round_within(value, 0, MAX_GRAIN, 1) for value in grain],
    )


def _find_writing_span(darkness: np.ndarray) -> tuple[int, int] | None:
    """Return the half-open range of columns with writing, given a `darkness` without rules."""
    inner = cv2.blur(darkness, (2, 2))[HEIGHT // 6 : -HEIGHT // 6]  # the outer rows may show neighboring lines
    is_ink = (inner > max(0.1, 0.35 * inner.max())).astype(np.uint8)
    _, _, stats, _ = cv2.connectedComponentsWithStats(is_ink)
    strokes = stats[1:][stats[1:, cv2.CC_STAT_AREA] >= 15]  # not specks
    lefts, widths = strokes[:, cv2.CC_STAT_LEFT], strokes[:, cv2.CC_STAT_WIDTH]
    return (int(lefts.min()), int((lefts + widths).max())) if len(strokes) else None


def measure_background(image: ImageArray) -> BackgroundTemplate:
    """Return the template of an RGB crop of one line or field. It has margins if the crop has writing."""
    image = resize_to_height(image, HEIGHT)
    darkness, width = _compute_darkness(to_grayscale(image)), image.shape[1]
    template = _measure_paper(image, darkness)
    # Each pixel's color on white paper. Its brightness comes from `darkness`, which does not depend on the lighting.
    tint = (image + np.float32(1)) / (np.array(template.paper, np.float32) + 1)
    transmittance = tint * ((1 - darkness) / cv2.cvtColor(tint, cv2.COLOR_RGB2GRAY))[..., None]
    rule_paths = _find_rule_paths(darkness)
    rules = [_measure_rule(darkness, transmittance, path, path.mean() + 0.5, is_horizontal=True) for path in rule_paths]
    vertical_paths = _find_vertical_paths(darkness, rule_paths)
    columns = [float(path.mean()) + 0.5 for path in vertical_paths]

    def measure_vertical(index: int, position: float) -> RuleConfig:
        transposed = darkness.T, transmittance.swapaxes(0, 1)
        return _measure_rule(*transposed, vertical_paths[index], position, is_horizontal=False)

    writing = darkness.copy()
    for path in rule_paths:
        writing[np.abs(np.arange(HEIGHT)[:, None] - path) <= 4] = 0
    for column in columns:
        writing[:, max(0, int(column) - 5) : int(column) + 6] = 0
    span = _find_writing_span(writing)
    left, right = span or (width // 2, width // 2)
    lines: dict[str, object] = {"rules": tuple(rules)}
    # Without a rule to join, a line that is closer to the writing than this may be the stem of a letter.
    min_gap = -HEIGHT / 4 if len(rules) > 1 else HEIGHT / 6
    spacing = _find_divider_spacing(columns, width)
    has_sides = bool(columns) and not (spacing and len(rules) > 2)  # squared paper has none
    if has_sides and columns[0] < left - min_gap:
        lines["left_side"] = measure_vertical(0, columns[0])
    if has_sides and columns[-1] > right + min_gap:
        lines["right_side"] = measure_vertical(-1, width - columns[-1])
    if spacing:
        lines["dividers"] = measure_vertical(len(columns) // 2, spacing)
    if span:
        lines["margins"] = tuple(
            _round_within(gap / HEIGHT, 0, MAX_TEMPLATE_MARGIN, 1) for gap in (left, width - right)
        )
    return template.model_copy(update=lines)


def _crop_fields(page: ImageArray) -> list[ImageArray]:
    """Return crops of the areas above the long horizontal lines of `page`, or else strips of its paper."""
    page = resize(page, *(np.array(page.shape[1::-1]) * min(_PAGE_SIZE / max(page.shape), 2)))
    darkness = cv2.blur(_compute_darkness(to_grayscale(page)), (_BLOCK_WIDTH, 1))
    ridges = cv2.morphologyEx(darkness, cv2.MORPH_TOPHAT, np.ones((7, 1), np.uint8))
    is_ridge = cv2.dilate((ridges > 1.5 * _MIN_RULE_DARKNESS).astype(np.uint8), np.ones((3, 9), np.uint8))
    _, _, stats, centers = cv2.connectedComponentsWithStats(
        cv2.morphologyEx(is_ridge, cv2.MORPH_OPEN, np.ones((1, HEIGHT + 1), np.uint8))
    )
    is_long = stats[1:, cv2.CC_STAT_WIDTH] >= _MIN_LINE_ASPECT_RATIO * HEIGHT
    lefts, widths, rows = stats[1:, cv2.CC_STAT_LEFT], stats[1:, cv2.CC_STAT_WIDTH], centers[1:, 1]
    lefts, rights, rows = lefts[is_long], (lefts + widths)[is_long], rows[is_long]
    fields = []
    for left, right, row in zip(lefts, rights, rows, strict=True):
        gaps = (row - rows)[(lefts < (left + right) / 2) & (rights > (left + right) / 2)]
        gaps = gaps[(gaps > 0.5 * HEIGHT) & (gaps < 2 * HEIGHT)]
        gap = gaps[np.abs(gaps - 0.8 * HEIGHT).argmin()] if gaps.size else 0.8 * HEIGHT
        fields.append(page[max(0, int(row - 1.12 * gap)) : int(row + 0.12 * gap) + 1, max(0, left - 4) : right + 4])
    return _select_evenly(fields or np.array_split(page, max(1, len(page) // HEIGHT)), _MAX_FIELDS_PER_PAGE)


def _select_evenly[Item](items: Sequence[Item], max_count: int) -> list[Item]:
    count = min(len(items), max_count)
    return [items[(2 * index + 1) * len(items) // (2 * count)] for index in range(count)]


def _list_images(path: StoragePath) -> list[Path]:
    if not path.exists():
        raise UserError(f"{path}: no such file or directory; check augment.backgrounds")
    root = fetch_local_path(path)
    images = [Path(str(file)) for file in (list_files(root) if root.is_dir() else [root]) if is_image_name(file.name)]
    if not images:
        raise UserError(f"{path}: contains no image; set augment.backgrounds to scans of blank forms or paper")
    return images


def _measure_files(paths: Sequence[StoragePath]) -> Iterator[BackgroundTemplate]:
    for file in _select_evenly([file for path in paths for file in _list_images(path)], _MAX_IMAGE_COUNT):
        image = np.asarray(open_image(file, str(file), MAX_PAGE_MEGAPIXELS).convert("RGB"))
        is_line = image.shape[1] >= _MIN_LINE_ASPECT_RATIO * len(image)
        templates = list(map(measure_background, [image] if is_line else _crop_fields(image)))
        # On a form with boxes, the other crops are the gaps between them.
        boxes = [template for template in templates if template.left_side or template.right_side or template.dividers]
        for template in _select_evenly(
            boxes if 3 * len(boxes) >= len(templates) else templates, _MAX_TEMPLATES_PER_PAGE
        ):
            yield template.model_copy(update={"margins": None})  # any margin would be that of printed text


def resolve_backgrounds(config: AugmentConfig) -> AugmentConfig:
    """Return `config` with the images in `backgrounds` replaced by their templates."""
    if not config.backgrounds:
        return config
    templates = (*config.background_templates, *_measure_files(config.backgrounds))
    return config.model_copy(update={"backgrounds": (), "background_templates": templates})
