"""Deform the base glyphs of a line according to a writer's style, vectorized over all points of the line."""

from functools import cache

import numpy as np
from scipy.ndimage import gaussian_filter1d

from handwriting.pen.glyph import Points
from handwriting.pen.style import DISTORTION_TERM_COUNT, NOISE_TABLE_LENGTH, Allograph, WriterStyle
from handwriting.utils.rng import create_rng

# Standard deviation of each distortion term: width, height, shear, tilt, x bend, y bend, taper and baseline offset.
_WRITER_BIAS_STD = np.array([0.10, 0.04, 0.07, 0.06, 0.05, 0.04, 0.09, 0.02])
_JITTER_STD = np.array([0.08, 0.06, 0.06, 0.05, 0.04, 0.035, 0.06, 0.045])
_MAX_DISTORTION_STDS = 2.0  # beyond this, one letter can resemble another
_MAX_NOISE_STDS = 1.9
_NOISE_SIGMA_POINTS = 4.5  # about half an x-height of arc length
_NOISE_GAP_POINTS = 40  # skipped between strokes, so that their noise is independent


def deform_glyphs(
    bases: list[str],
    allographs: list[Allograph],
    word_positions: list[float],
    style: WriterStyle,
    rng: np.random.Generator,
) -> Points:
    """Return the concatenated points of `allographs` after style, writer bias and jitter, each centered on x = 0.

    `bases` has the character of each allograph, and `word_positions` its position within its word, from 0 to 1.
    """
    glyphs = [allograph.glyph for allograph in allographs]
    point_counts = np.array([len(glyph.points) for glyph in glyphs])
    stroke_lengths = np.array([length for glyph in glyphs for length in glyph.stroke_lengths])
    stroke_ends = stroke_lengths.cumsum()
    endpoints = np.concatenate([stroke_ends - stroke_lengths, stroke_ends - 1])

    # Values per letter.
    raw_biases = np.array([allograph.writer_bias for allograph in allographs])  # (letters, terms)
    biases = raw_biases.clip(-_MAX_DISTORTION_STDS, _MAX_DISTORTION_STDS)
    jitter = rng.standard_normal((len(glyphs), DISTORTION_TERM_COUNT)).clip(-_MAX_DISTORTION_STDS, _MAX_DISTORTION_STDS)
    is_lowercase = np.array([base.islower() for base in bases])
    capital_scales = np.array([(style.digit_height if base.isdigit() else style.capital_height) / 2 for base in bases])
    body_scales = _sample_body_scales(raw_biases[:, 1], word_positions, style, rng)
    capital_x_scales = capital_scales ** (1 - 0.5 * style.looseness) * style.letter_width**0.6
    x_scales = np.where(is_lowercase, style.letter_width * body_scales, capital_x_scales)
    noise_scales = [style.looseness * (1 if base.isalpha() and base.isascii() else 0.4) for base in bases]
    centers = [glyph.center_x for glyph in glyphs]

    # Values per point.
    terms = (biases * _WRITER_BIAS_STD + jitter * (_JITTER_STD * style.unsteadiness)).T.repeat(point_counts, axis=1)
    width, height, shear, tilt, bend_x, bend_y, taper, y_offset = terms
    letter_values = np.array([capital_scales, body_scales, x_scales, noise_scales, centers, 3 * biases[:, 0]])
    capital_scale, body_scale, x_scale, noise_scale, center, phase = letter_values.repeat(point_counts, axis=1)
    is_lowercase = is_lowercase.repeat(point_counts)

    points = np.concatenate([glyph.points for glyph in glyphs])
    _round_corners(points, endpoints, np.where(is_lowercase, style.haste, 0.0))
    _straighten_strokes(points, endpoints, np.where(is_lowercase, style.angularity, 0.0))
    points += noise_scale * _sample_stroke_noise(allographs, point_counts, stroke_lengths, rng)
    x, y = points.real - center, points.imag.copy()
    x = _widen_loops(x, y, point_counts, np.where(is_lowercase, style.flourish - 1, 0.0))
    x = x * (1 + width + taper * (y - 0.5).clip(-1, 1)) + shear * (y - 0.5)
    x = (x + bend_x * np.sin(2.6 * y + phase, dtype=np.float32)) * x_scale
    descender_y, ascender_y = style.descender / 0.9 * np.minimum(y, 0), (style.ascender - 1) * np.maximum(y - 1, 0)
    y = np.where(is_lowercase, body_scale * y.clip(0, 1) + descender_y + ascender_y, y * capital_scale)
    y = y * (1 + height) + (tilt + style.rise) * x + bend_y * np.sin(4 * x - phase, dtype=np.float32) + y_offset
    points.real, points.imag = x, y
    return points


def _sample_body_scales(
    biases: np.ndarray, word_positions: list[float], style: WriterStyle, rng: np.random.Generator
) -> np.ndarray:
    """Return the x-height scale of each letter. It varies at random, and decays toward the end of a word."""
    variation = (biases + rng.standard_normal(len(biases))).clip(-2.5, 2.5)
    scales = np.exp(0.12 * style.size_variation * variation + 0.3 * style.size_decay * (0.4 - np.array(word_positions)))
    return np.asarray(scales.clip(0.7, min(1.3, 0.55 + 0.33 * style.ascender)))  # larger ones would resemble capitals


def _round_corners(points: Points, endpoints: np.ndarray, strength: np.ndarray) -> None:
    """Apply Laplacian smoothing in place, keeping the points at the indices `endpoints` fixed."""
    weights = 0.3 * strength.astype(np.complex128)
    weights[endpoints] = 0
    for _ in range(4):
        steps = points[1:] - points[:-1]
        points[1:-1] += weights[1:-1] * (steps[1:] - steps[:-1])


def _straighten_strokes(points: Points, endpoints: np.ndarray, strength: np.ndarray) -> None:
    """Move points in place toward the polyline through the endpoints and vertical extrema of each stroke."""
    is_rising, is_corner = points.imag[1:] > points.imag[:-1], np.zeros(len(points), bool)
    is_corner[1:-1] = is_rising[1:] != is_rising[:-1]
    is_corner[endpoints] = True
    [corners] = is_corner.nonzero()
    points += 0.45 * strength * (np.interp(np.arange(len(points)), corners, points[corners]) - points)


def _widen_loops(x: np.ndarray, y: np.ndarray, point_counts: np.ndarray, growth: np.ndarray) -> np.ndarray:
    """Return `x` with the ascender and descender of each letter scaled by 1 + `growth` about their centroid."""
    weights, starts = (2 * np.abs(y - 0.5) - 1.2).clip(0, 1), point_counts.cumsum() - point_counts
    centroids = np.add.reduceat(x * weights, starts) / (np.add.reduceat(weights, starts) + 1e-6)
    return np.asarray(x + (x - centroids.repeat(point_counts)) * weights * growth)


def _sample_stroke_noise(
    allographs: list[Allograph], point_counts: np.ndarray, stroke_lengths: np.ndarray, rng: np.random.Generator
) -> Points:
    """Return a displacement for each point: one term that is fixed per allograph, plus one that is random.

    The noise is a function of arc length, so unlike an image warp it can open loops and separate touching strokes.
    """
    random_offsets = NOISE_TABLE_LENGTH * rng.random(len(allographs))
    offsets = np.array([[allograph.noise_offset for allograph in allographs], random_offsets], int)  # (2, letters)
    gaps = np.arange(0, _NOISE_GAP_POINTS * len(stroke_lengths), _NOISE_GAP_POINTS).repeat(stroke_lengths)
    positions = np.arange(len(gaps)) + gaps
    indices = positions + (offsets - positions[point_counts.cumsum() - point_counts]).repeat(point_counts, axis=1)
    writer_noise, instance_noise = _build_noise_table().take(indices, mode="wrap")
    return np.asarray(0.08 * writer_noise + 0.06 * instance_noise, np.complex128)


@cache
def _build_noise_table() -> Points:
    """Return smooth, periodic 2D noise with zero mean and about unit variance."""
    white_noise = create_rng(0, "course").standard_normal((2, NOISE_TABLE_LENGTH))  # the string is part of the seed
    noise = gaussian_filter1d(white_noise, _NOISE_SIGMA_POINTS, mode="wrap")
    x, y = _MAX_NOISE_STDS * np.tanh(noise / noise.std() / _MAX_NOISE_STDS)
    return np.asarray(x + 1j * y)
