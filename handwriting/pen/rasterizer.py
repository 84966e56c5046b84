"""Rasterize strokes with a round tip and varying pressure."""

import cv2
import numpy as np

from handwriting.pen.glyph import Points
from handwriting.pen.style import WriterStyle
from handwriting.types import InkMask

_OVERSAMPLING = 4
_SUBPIXEL_BITS = 3
_SIMPLIFICATION_TOLERANCE_PIXELS = 0.2
_MAX_DOT_POINTS = 6  # strokes this short are dots, which are drawn thicker so that they stay visible
_MIN_DOT_SIZE = 0.037  # in image heights


def rasterize_strokes(
    points: Points,
    stroke_lengths: np.ndarray,
    shape: tuple[int, int],
    style: WriterStyle,
    scale: float,
    rng: np.random.Generator,
) -> InkMask:
    """Return an ink mask of `shape`. `points` are column + i * row, and `scale` is the x-height in pixels."""
    height, width = shape
    stroke_width, pressure_variation = style.stroke_width * scale, style.pressure_variation
    canvas = np.zeros((height * _OVERSAMPLING, width * _OVERSAMPLING), np.uint8)
    fixed_point = np.rint(points.view(np.float64).reshape(-1, 2) * (_OVERSAMPLING << _SUBPIXEL_BITS)).astype(np.int32)
    ends = stroke_lengths.cumsum()
    starts, is_vertex = ends - stroke_lengths, _find_vertices(points)

    def draw_polylines(firsts: np.ndarray, lasts: np.ndarray, relative_width: float, opacity: float) -> None:
        keep_mask = is_vertex.copy()
        keep_mask[firsts] = keep_mask[lasts] = True
        vertices, counts = fixed_point[keep_mask], keep_mask.cumsum()
        ranges = zip(counts[firsts].tolist(), counts[lasts].tolist(), strict=True)
        polylines = [vertices[first - 1 : last] for first, last in ranges]
        color, thickness = (round(255 * opacity),), max(2, round(stroke_width * relative_width * _OVERSAMPLING - 0.5))
        cv2.polylines(canvas, polylines, isClosed=False, color=color, thickness=thickness, shift=_SUBPIXEL_BITS)

    # Pressure is low on upstrokes and at the end of a stroke. The masks refer to the step that starts at each point.
    steps = points[1:] - points[:-1]
    is_heavy = np.concatenate([steps.imag > -0.4 * np.abs(steps.real), [False]])
    is_heavy[ends - 1] = is_heavy[ends - 2] = False
    is_light = ~is_heavy
    is_light[ends - 1] = False
    draw_polylines(*_find_runs(is_light), 1 - 0.7 * pressure_variation, 1 - 0.6 * pressure_variation)
    draw_polylines(*_find_runs(is_heavy), 1 + 0.2 * pressure_variation, 1)
    is_dot = stroke_lengths <= _MAX_DOT_POINTS
    is_dot &= np.abs(points[ends - 1] - points[starts]) < max(1.2 * stroke_width, _MIN_DOT_SIZE * height)
    draw_polylines(starts[is_dot], ends[is_dot] - 1, max(1.3, _MIN_DOT_SIZE * height / stroke_width), 1)

    for _ in range(2):  # halving twice is much faster than one resize by a factor of four
        canvas = np.asarray(cv2.resize(canvas, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA), np.uint8)
    opacity = 1 - 0.7 * pressure_variation * rng.random((4, 2 + 6 * width // height), np.float32)
    return np.asarray(cv2.multiply(canvas, cv2.resize(opacity, (width, height)), dtype=cv2.CV_8U), np.uint8)


def _find_vertices(points: Points) -> np.ndarray:
    """Return a mask that is false for nearly collinear points. Drawing time is proportional to the point count."""
    is_vertex = np.ones(len(points), bool)
    for stride in (1, 2):
        neighbors, centers = points[:: 2 * stride], slice(stride, len(points) - stride, 2 * stride)
        deviations = np.abs(neighbors[1:] + neighbors[:-1] - 2 * points[centers])
        is_vertex[centers] = deviations > 2 * _SIMPLIFICATION_TOLERANCE_PIXELS
    is_vertex[2:-1:4] |= is_vertex[1:-2:4] | is_vertex[3::4]  # drop a point of stride 2 only with both its neighbors
    return is_vertex


def _find_runs(step_mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the first and last point index of each run of true values in `step_mask`."""
    [edges] = (step_mask != np.concatenate([[False], step_mask[:-1]])).nonzero()
    return edges[::2], edges[1::2]
