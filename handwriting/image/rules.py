"""Detects the printed lines of a form, and subtracts them from the writing.

All functions take a darkness image: the fraction of the paper's brightness that each pixel absorbs, from 0 to 255.
"""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from handwriting.image.ops import remap
from handwriting.types import InkMask

_MAX_SLOPE = 0.09
_MAX_RULE_COUNT = 16
_MAX_REJECTED_CANDIDATES = 2
_MAX_FIT_DEGREE = 3
_FIT_TOLERANCES_PIXELS = (2, 3, 2.5, 2, 1.2)
_MIN_DASH_CORRELATION = 0.4
_MIN_DASH_COUNT = 8
_SOLID_LAGS = np.arange(1, 6) * 9
_MIN_RUN_PIXELS = 33
_OFFSETS = np.arange(-6, 7)  # across a printed line

_DIVIDER_SHEARS = np.array([0, -0.02, 0.02, -0.04, 0.04])  # relative to the perpendicular of the rules
_DIVIDER_SAMPLE_COUNT = 24
_MIN_DIVIDER_COVERAGE = 0.95
_MAX_SIDE_OFFSET_PIXELS = 12
_TICK_PROBE_PIXELS = 7
_MIN_COMB_PERIOD_PIXELS = 12
_MIN_COMB_TOOTH_COUNT = 6


class Rule(NamedTuple):
    """A nearly horizontal printed line from column `left` to `right`, which may be curved or dashed."""

    rows: np.ndarray  # (image width,) its center in each column
    left: int
    right: int
    lags: np.ndarray  # horizontal shifts under which it repeats
    profile: np.ndarray  # its darkness at `_OFFSETS` from the center

    @property
    def slope(self) -> float:
        """The mean change in row per column."""
        return float(self.rows[self.right - 1] - self.rows[self.left]) / (self.right - self.left)

    @property
    def thickness(self) -> int:
        """The number of rows with a significant part of its darkness."""
        return int(np.count_nonzero(self.profile > 0.25 * self.profile.max()))


class Divider(NamedTuple):
    """A nearly vertical printed line: the side of a box or table cell, or a tooth of a comb."""

    rows: np.ndarray
    columns: np.ndarray  # its center in each of `rows`


def _sample_darkness(darkness: InkMask, x: np.ndarray, y: np.ndarray) -> InkMask:
    return remap(darkness, x, y, cv2.INTER_LINEAR)


def _find_ridges(darkness: InkMask, threshold: float) -> InkMask:
    """Return a mask of the center pixels of thin horizontal structures."""
    smooth = cv2.GaussianBlur(cv2.blur(darkness, (7, 1)), (1, 5), 1.1, borderType=cv2.BORDER_CONSTANT)
    padded = cv2.copyMakeBorder(smooth, 5, 5, 0, 0, cv2.BORDER_CONSTANT)
    flanks = np.minimum(padded[:-10], padded[10:])
    is_maximum = (smooth > padded[4:-6]) & (smooth >= padded[6:-4])
    return np.asarray(is_maximum & (smooth > int(threshold / 3)) & (smooth // 3 > flanks)).view(np.uint8)


def _fit_curve(x: np.ndarray, y: np.ndarray, rows: np.ndarray, height: int) -> tuple[np.ndarray, np.ndarray]:
    """Refit `rows` to the nearby points (`x`, `y`). Return the new rows, and which points lie on them."""
    powers = np.vander(np.linspace(-1, 1, len(rows)), _MAX_FIT_DEGREE + 1, increasing=True)
    for tolerance in _FIT_TOLERANCES_PIXELS:
        is_near = np.abs(y - rows[x]) <= tolerance
        if not is_near.any():
            break
        # A curve that is fitted to a short line would follow the letters.
        basis = powers[:, : 2 + min(_MAX_FIT_DEGREE - 1, int(is_near.sum()) // (3 * height))]
        design = basis[x[is_near]]
        rows = basis @ np.linalg.solve(design.T @ design + 1e-6 * np.eye(basis.shape[1]), design.T @ y[is_near])
    return rows, np.abs(y - rows[x]) <= _FIT_TOLERANCES_PIXELS[-1]


def _find_longest_run(is_set: np.ndarray, max_gap: int) -> tuple[int, int]:
    """Return the half-open range of the longest run of true values with gaps of at most `max_gap`."""
    indices = np.flatnonzero(is_set)
    if not indices.size:
        return 0, 0
    is_gap = np.diff(indices) > max_gap + 1
    starts, ends = indices[np.append(True, is_gap)], indices[np.append(is_gap, True)] + 1
    longest = np.argmax(ends - starts)
    return int(starts[longest]), int(ends[longest])


def _find_dash_lags(signal: np.ndarray, max_period: int) -> np.ndarray:
    """Return the shifts under which `signal` repeats, or none if it is not periodic."""
    max_period = min(max_period, len(signal) // _MIN_DASH_COUNT)
    signal = signal - signal.mean()
    correlation = np.fft.irfft(np.abs(np.fft.rfft(signal, 2 * len(signal))) ** 2)[: len(signal) // 2]
    correlation /= correlation[0] + 1e-6
    prominence = (correlation - np.minimum.accumulate(correlation).clip(0))[1:-1]
    is_peak = (correlation[1:-1] > correlation[:-2]) & (correlation[1:-1] >= correlation[2:])
    strength = np.where(is_peak, prominence, 0)
    if strength[:max_period].max(initial=0) < _MIN_DASH_CORRELATION:
        return np.zeros(0, int)
    lags = np.argsort(-strength, kind="stable")[: len(_SOLID_LAGS)]
    return np.asarray(lags[strength[lags] > 0] + 1)


def _verify_rule(darkness: InkMask, rows: np.ndarray, ridge_columns: np.ndarray, min_length: int) -> Rule | None:
    """Return the rule along `rows` if the darkness there is continuous or periodic, which writing is not."""
    height, width = darkness.shape
    band = _sample_darkness(darkness, np.arange(width), rows + _OFFSETS[:, None])
    signal = band[np.abs(_OFFSETS) <= 1].max(axis=0)
    has_ridge = np.bincount(ridge_columns, minlength=width) > 0
    level = np.median(cv2.dilate(signal[None], np.ones((1, 7), np.uint8))[0, has_ridge])  # of the dots, if any
    is_dark = signal > 0.4 * level
    left, right = _find_longest_run(is_dark, max_gap=1)
    is_solid = right - left >= min_length and has_ridge[left:right].mean() > 0.6
    left, right = _find_longest_run(is_dark, max_gap=height // 3)
    if right - left < min_length:
        return None
    lags = _find_dash_lags(np.minimum(signal[left:right], level), 3 * height // 2)
    # Cursive letters such as m are periodic too, but over a short distance.
    is_dashed = lags.size and right - left >= 0.4 * width
    if not (is_dashed or is_solid):
        return None
    profile = np.percentile(band[:, left:right][:, is_dark[left:right]], 35, axis=1)
    return Rule(rows, left, right, lags if lags.size else _SOLID_LAGS, profile)


def find_rules(darkness: InkMask, threshold: float) -> list[Rule]:
    """Return the solid, dashed and dotted horizontal lines that are darker than `threshold`."""
    height, width = darkness.shape
    min_length = int(np.clip(0.7 * width, 1.2 * height, 2.5 * height))
    if width < min_length:
        return []
    ridges = _find_ridges(darkness, threshold)
    y, x = np.divmod(np.flatnonzero(ridges.view(bool)), width)
    max_angle = min(_MAX_SLOPE, height / width)
    angle_step, angle_range = min(3 / width, max_angle), (np.pi / 2 - max_angle, np.pi / 2 + max_angle)
    min_votes = max(min_length // 2, width // 6)
    rules: list[Rule] = []
    rejected_count = 0
    while len(rules) < _MAX_RULE_COUNT and rejected_count < _MAX_REJECTED_CANDIDATES:
        candidates = cv2.HoughLines(ridges, 2, angle_step, min_votes, None, 0, 0, *angle_range)
        if candidates is None or not len(candidates):
            break
        distance, angle = candidates.reshape(-1, 2)[0]
        line = (distance - np.arange(width) * np.cos(angle)) / np.sin(angle)
        rows, is_inlier = _fit_curve(x, y, line, height)
        if is_inlier.any() and (rule := _verify_rule(darkness, rows, x[is_inlier], min_length)):
            rules.append(rule)
        else:
            rejected_count += 1
        is_used = np.abs(y - rows[x]) <= 2
        ridges[y[is_used], x[is_used]] = 0
        x, y = x[~is_used], y[~is_used]
    return rules


def _include_runs(printed: InkMask, darkness: InkMask, run_shape: tuple[int, int]) -> InkMask:
    """Add the straight runs of `darkness` next to `printed`, which is blurred by interpolation and slightly offset."""
    runs = cv2.morphologyEx(darkness, cv2.MORPH_OPEN, np.ones(run_shape, np.uint8))
    bound = cv2.convertScaleAbs(cv2.dilate(printed, np.ones((3, 3), np.uint8)), alpha=1.3)
    return np.asarray(np.maximum(printed, np.minimum(runs, bound)), np.uint8)


def render_rules(darkness: InkMask, rules: Sequence[Rule]) -> InkMask:
    """Return the darkness of `rules` alone: the median of shifted copies, in which the writing does not repeat."""
    height, width = darkness.shape
    printed = np.zeros_like(darkness)
    for rule in rules:
        columns = np.arange(rule.left, rule.right)
        offsets = _OFFSETS[np.convolve(rule.profile > 0.1 * rule.profile.max(), np.ones(3), "same") > 0]
        rows = (rule.rows[columns].round().astype(int) + offsets[:, None]).clip(0, height - 1)
        copies = []
        for lag in (0, *rule.lags, *-rule.lags):
            is_inside = (columns + lag >= rule.left) & (columns + lag < rule.right)
            x = np.where(is_inside, columns + lag, columns - lag).clip(0, width - 1)
            copies.append(_sample_darkness(darkness, x, rows + (rule.rows[x] - rule.rows[columns])))
        median = np.sort(np.stack(copies, axis=-1).astype(np.int32))[..., len(rule.lags)]
        # The profile is an upper bound where dense writing raises the median.
        bound = 1.5 * cv2.dilate(rule.profile[:, None], np.ones((3, 1), np.uint8))[offsets - _OFFSETS[0]]
        printed[rows, columns] = np.maximum(printed[rows, columns], np.minimum(median, bound))
    return _include_runs(printed, darkness, (1, _MIN_RUN_PIXELS))


def _find_crossing_lines(
    darkness: InkMask, start_rows: np.ndarray, end_rows: np.ndarray, shears: np.ndarray, threshold: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the middle columns and the shears of the straight lines from `start_rows` to `end_rows`."""
    columns = np.arange(darkness.shape[1])
    sample_count = int(np.clip(np.abs(end_rows - start_rows).mean(), 2, _DIVIDER_SAMPLE_COUNT))
    offsets = np.linspace(-0.5, 0.5, sample_count)[:, None] * (end_rows - start_rows)
    rows = offsets + (start_rows + end_rows) / 2
    samples = np.stack([_sample_darkness(darkness, columns + shear * offsets, rows) for shear in shears])
    is_covered = (samples > threshold).mean(axis=1) >= _MIN_DIVIDER_COVERAGE
    scores = np.where(is_covered, np.sqrt(samples, dtype=np.float32).mean(axis=1) ** 2, 0)  # (shears, width)
    best_scores = scores.max(axis=0)
    padded = np.pad(best_scores, 2)
    peaks = np.flatnonzero(
        (best_scores > np.maximum(padded[:-4], padded[1:-3])) & (best_scores >= np.maximum(padded[3:-1], padded[4:]))
    )
    left, center, right = (padded[peaks + offset] for offset in (1, 2, 3))
    centers = peaks + (right - left) / (left + center + right)
    return centers, shears[scores[:, peaks].argmax(axis=0)]


def _select_periodic(columns: np.ndarray, min_span: float) -> np.ndarray:
    """Return which of the sorted `columns` form a nearly complete, evenly spaced series over at least `min_span`."""
    no_selection = np.zeros(len(columns), bool)
    if len(columns) < _MIN_COMB_TOOTH_COUNT:
        return no_selection
    max_period = min(np.ptp(columns) / (_MIN_COMB_TOOTH_COUNT - 1), 160)
    periods = np.arange(_MIN_COMB_PERIOD_PIXELS, max_period + 1, 0.25)[:, None, None]
    if not periods.size:
        return no_selection
    expected = columns[:, None] + periods * np.array([-1, 1, -2, 2, -3, 3])  # (periods, columns, 6)
    nearest = np.searchsorted((columns[1:] + columns[:-1]) / 2, expected)
    is_match = np.abs(columns[nearest] - expected) <= 1 + 0.015 * periods
    is_member = is_match.sum(axis=2) >= 5
    best = is_member.sum(axis=1).argmax()
    selection = is_member[best].copy()
    selection[nearest[best][is_match[best] & is_member[best][:, None]]] = True
    gaps = np.diff(columns[selection])
    regular_gaps = gaps[np.abs(gaps / periods[best].item() - 1) < 0.12]
    return np.asarray(selection) if regular_gaps.sum() >= min_span else no_selection


def find_box_sides(above: Rule | None, below: Rule | None) -> list[float]:
    """Return the columns at which both rules start or end, other than the image borders."""
    if not (above and below):
        return []
    pairs = (above.left, below.left), (above.right - 1, below.right - 1)
    sides = [(first + second) / 2 for first, second in pairs if abs(first - second) <= _MAX_SIDE_OFFSET_PIXELS]
    return [side for side in sides if 0 < side < len(above.rows) - 1]


def find_dividers(
    darkness: InkMask, above: Rule | None, below: Rule | None, threshold: float, min_length: float
) -> list[Divider]:
    """Return the vertical lines that connect two rules. A missing rule stands for the image border.

    A letter's stem can also connect them, so a line must reach `min_length`, be part of a comb, or be a box's side.
    """
    height, width = darkness.shape
    rules = [rule for rule in (above, below) if rule]
    top = (above.rows if above else np.zeros(width)).clip(0, height - 1)
    bottom = (below.rows if below else np.full(width, height - 1)).clip(0, height - 1)
    shears = _DIVIDER_SHEARS - (np.mean([rule.slope for rule in rules]) if rules else 0)
    columns, shears = _find_crossing_lines(darkness, top + 2, bottom - 2, shears, threshold)
    is_printed = _select_periodic(columns, width / 3)
    for side in find_box_sides(above, below):
        is_printed |= np.abs(columns - side) < 5
    dividers, rows = [], np.arange(height)
    for column, shear, is_accepted in zip(columns, shears, is_printed, strict=True):
        first, last = top[int(column)] - 3, bottom[int(column)] + 3
        centers = column + shear * (rows - (first + last) / 2)
        is_dark = _sample_darkness(darkness, centers + np.arange(-1, 2)[:, None], rows).max(axis=0) > threshold
        start, end = _find_longest_run(is_dark | (rows >= first) & (rows <= last), max_gap=1)  # it may cross the rules
        if is_accepted or end - start >= min_length:
            dividers.append(Divider(rows[start:end], centers[start:end]))
    return dividers


def find_ticks(darkness: InkMask, rule: Rule, direction: int, threshold: float) -> list[Divider]:
    """Return the evenly spaced vertical lines that extend from `rule` upward (`direction` -1) or downward (1)."""
    height, shear = len(darkness), -rule.slope
    start = rule.rows + direction * (rule.thickness / 2 + 1)
    end = start + direction * (_TICK_PROBE_PIXELS - 1)
    columns, _ = _find_crossing_lines(darkness, start, end, np.array([shear]), threshold)
    columns = columns[_select_periodic(columns, 0.7 * (rule.right - rule.left))]
    if not columns.size:
        return []
    bases, steps = rule.rows[columns.astype(int)], direction * np.arange(height)[:, None]
    middle_offset = direction * (rule.thickness + _TICK_PROBE_PIXELS + 1) / 2
    samples = _sample_darkness(darkness, columns + shear * (steps - middle_offset), bases + steps)
    length = int(np.append(np.percentile(samples, 30, axis=1) > threshold, False).argmin())
    all_rows = [(round(base) + steps[: length + 1, 0]).clip(0, height - 1) for base in bases]
    return [
        Divider(rows, column + shear * (rows - rows[0] - middle_offset))
        for column, rows in zip(columns, all_rows, strict=True)
    ]


def render_dividers(darkness: InkMask, dividers: Sequence[Divider]) -> InkMask:
    """Return the darkness of `dividers` alone, from a low quantile along each, which excludes the writing."""
    printed = np.zeros_like(darkness)
    for rows, centers in dividers:
        samples = _sample_darkness(darkness, centers[:, None] + _OFFSETS, rows[:, None])
        profile = np.sort(samples, axis=0)[len(rows) // 3]
        columns = (centers.round().astype(int)[:, None] + _OFFSETS).clip(0, darkness.shape[1] - 1)
        values = np.interp(columns - centers[:, None], _OFFSETS, profile)
        printed[rows[:, None], columns] = np.maximum(printed[rows[:, None], columns], values)
    return _include_runs(printed, darkness, (_MIN_RUN_PIXELS, 1))


def subtract_print(darkness: InkMask, printed: InkMask, stroke_darkness: float, thickness: int) -> InkMask:
    """Remove `printed` lines of up to `thickness` pixels, and restore the strokes that cross them."""
    square = np.ones((3, 3), np.uint8)
    envelope = cv2.addWeighted(printed, 1, cv2.dilate(printed, square), 0.08, 0)  # allows for estimation errors
    # Transmittances multiply. The lower bound limits the amplification of noise under a black line.
    writing = cv2.divide(cv2.subtract(darkness, envelope), cv2.max(~printed, 100), scale=255)
    # Aliasing leaves spots on a printed line. Unlike strokes, they have no ink nearby outside the line.
    is_covered = envelope > int(0.2 * stroke_darkness)
    nearby_ink = cv2.dilate(writing * ~is_covered, square, iterations=3)
    is_spot = (nearby_ink < 0.3 * stroke_darkness) & is_covered
    writing = np.minimum(writing * ~is_spot, nearby_ink)
    size = (thickness + 3) | 1
    diagonal = np.eye(size, dtype=np.uint8)
    bridges = writing
    for kernel in (np.ones((size, 1), np.uint8), np.ones((1, size), np.uint8), diagonal, diagonal[::-1].copy()):
        bridges = np.maximum(bridges, cv2.morphologyEx(writing, cv2.MORPH_CLOSE, kernel))
    return np.asarray(np.maximum(writing, np.minimum(bridges, darkness) * is_covered), np.uint8)
