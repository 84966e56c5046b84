"""Resizing, cropping and scaling of ink masks, and the geometry of the canonical canvas.

On that canvas all words share one baseline and x-height, so separately generated words align.
"""

import cv2
import numpy as np

from handwriting.types import ImageArray, InkMask

HEIGHT = 64
BASELINE = 46
X_HEIGHT = 14
REFERENCE_WIDTH = 192  # of a style reference: about three words
INK_THRESHOLD = 64  # the lowest mask value that counts as ink

_MAX_SCALE = 4
_MAX_SCALED_WIDTH = 4096  # a wider reference adds no information about the style


def to_grayscale(image: ImageArray) -> ImageArray:
    """Convert an RGB image to (height, width). A grayscale image is returned unchanged."""
    return image if image.ndim == 2 else np.asarray(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), np.uint8)


def resize(image: InkMask, width: float, height: float) -> InkMask:
    """Resize to the rounded size, with area interpolation if the height shrinks and else bicubic."""
    method = cv2.INTER_AREA if height < image.shape[0] else cv2.INTER_CUBIC
    return np.asarray(cv2.resize(image, (max(1, round(width)), max(1, round(height))), interpolation=method), np.uint8)


def resize_to_height(image: InkMask, height: float) -> InkMask:
    """Resize to `height`, preserving the aspect ratio."""
    return resize(image, image.shape[1] * height / image.shape[0], height)


def limit_height(image: InkMask, max_height: int) -> InkMask:
    """Scale down to `max_height`, preserving the aspect ratio. A smaller image is returned unchanged."""
    return resize_to_height(image, max_height) if len(image) > max_height else image


def remap(ink_mask: InkMask, x: np.ndarray, y: np.ndarray, interpolation: int = cv2.INTER_CUBIC) -> InkMask:
    """Interpolate `ink_mask` at the coordinates `x` and `y`, which broadcast to the shape of the result."""
    x, y = (np.ascontiguousarray(coordinates, np.float32) for coordinates in np.broadcast_arrays(x, y))
    return np.asarray(cv2.remap(ink_mask, x, y, interpolation), np.uint8)


def has_writing(ink_mask: InkMask) -> bool:
    """Return whether any pixel reaches `INK_THRESHOLD`."""
    return bool(ink_mask.max() >= INK_THRESHOLD)


def find_ink_span(ink_mask: InkMask, axis: int, threshold: int = INK_THRESHOLD) -> tuple[int, int]:
    """Return the half-open range of rows (axis 0) or columns (axis 1) with ink, or (0, 0) if there is none."""
    indices = np.flatnonzero(ink_mask.max(axis=1 - axis, initial=0) >= threshold)
    return (int(indices[0]), int(indices[-1]) + 1) if indices.size else (0, 0)


def trim_sides(ink_mask: InkMask, margin: int) -> InkMask:
    """Crop the blank columns on both sides to at most `margin`."""
    left, right = find_ink_span(ink_mask, axis=1)
    return ink_mask[:, max(0, left - margin) : right + margin] if right else ink_mask


def pad_to_multiple(ink_mask: InkMask, multiple: int) -> InkMask:
    """Pad on the right until the width is divisible by `multiple`."""
    return np.pad(ink_mask, ((0, 0), (0, -ink_mask.shape[1] % multiple)))


def repeat_to_width(ink_mask: InkMask, width: int) -> InkMask:
    """Tile horizontally and crop to `width`."""
    return np.tile(ink_mask, (1, -(-width // ink_mask.shape[1])))[:, :width]


def sample_window(ink_mask: InkMask, width: int, rng: np.random.Generator) -> InkMask:
    """Return a random horizontal crop of at most `width` columns."""
    start = int(rng.integers(max(1, ink_mask.shape[1] - width + 1)))
    return ink_mask[:, start : start + width]


def select_densest_window(ink_mask: InkMask) -> InkMask:
    """Return the `REFERENCE_WIDTH` consecutive columns with the most ink."""
    cumulative_ink = np.cumsum(ink_mask.sum(axis=0, dtype=np.int64))
    window_sums = cumulative_ink[REFERENCE_WIDTH:] - cumulative_ink[:-REFERENCE_WIDTH]
    start = int(window_sums.argmax()) if window_sums.size else 0
    return ink_mask[:, start : start + REFERENCE_WIDTH]


def _compute_row_quantiles(ink_mask: InkMask, quantiles: tuple[float, ...]) -> list[float]:
    cumulative_ink = np.cumsum(ink_mask.sum(axis=1, dtype=np.float64) + 1e-3)
    rows = np.interp(np.array(quantiles) * cumulative_ink[-1], cumulative_ink, np.arange(1, len(ink_mask) + 1))
    return list(map(float, rows))


def scale_onto_canvas(ink_mask: InkMask, scale: float, row: float, target_row: float, height: int = HEIGHT) -> InkMask:
    """Scale onto a canvas of `height` rows, so that the input's `row` maps to `target_row`."""
    scale = min(scale, _MAX_SCALE)
    scaled = resize_to_height(ink_mask[:, : int(_MAX_SCALED_WIDTH / scale)], len(ink_mask) * scale)
    translation = np.array([[1.0, 0, 0], [0, 1, round(target_row - row * len(scaled) / len(ink_mask))]])
    return np.asarray(cv2.warpAffine(scaled, translation, (scaled.shape[1], height)), np.uint8)


def scale_to_extent(ink_mask: InkMask, extent: float, middle_row: float, height: int = HEIGHT) -> InkMask:
    """Scale so that the central 80% of the ink spans `extent` rows, with its median on `middle_row`."""
    upper, median, lower = _compute_row_quantiles(ink_mask, (0.1, 0.5, 0.9))
    return scale_onto_canvas(ink_mask, extent / max(lower - upper, 1), median, middle_row, height)


def fit_to_canvas(ink_mask: InkMask, height: int = HEIGHT) -> InkMask:
    """Scale and shift a deskewed line to `X_HEIGHT` and `BASELINE`."""
    # The central half of a line's ink spans about one x-height, and its median is slightly above mid x-height.
    upper, median, lower = _compute_row_quantiles(ink_mask, (0.25, 0.5, 0.75))
    scale = X_HEIGHT / (1.1 * max(lower - upper, 1))
    return scale_onto_canvas(ink_mask, scale, median, BASELINE - 0.65 * X_HEIGHT, height)


def fill_height(ink_mask: InkMask) -> InkMask:
    """Crop to the ink and scale it to `HEIGHT` with a 2-pixel margin, as the Emuru paper preprocesses a line."""
    top, bottom = find_ink_span(ink_mask, axis=0)
    return np.pad(resize_to_height(trim_sides(ink_mask[top : bottom or None], margin=3), HEIGHT - 4), ((2, 2), (0, 0)))
