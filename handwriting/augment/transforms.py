"""Random image transforms. None of them moves the text, so word boxes stay valid.

Added lines and fragments are faint or clear of the text, so that they neither occlude nor resemble a diacritic.
"""

from functools import cache

import cv2
import numpy as np

from handwriting.augment.config import BLACK_INK_COLORS, AugmentConfig
from handwriting.image.ops import find_ink_span
from handwriting.types import ImageArray, InkMask
from handwriting.utils.rng import choose_random, create_rng

_BLUR_KERNEL_SIZE = 5
_FAINT_INK_THRESHOLD = 16  # includes the anti-aliased edges of strokes
_CLEARANCE_PIXELS = 3
_NOISE_STD_RANGE = (1.3, 6.4)  # gray levels
_NOISE_TABLE_LENGTH = 1 << 20


def add_neighbor_lines(ink_mask: InkMask, rng: np.random.Generator) -> InkMask:
    """Add fragments of the lines above and below. Each fragment touches the image border."""
    top, bottom = find_ink_span(ink_mask, axis=0, threshold=_FAINT_INK_THRESHOLD)
    neighbor = np.roll(ink_mask[top:bottom, ::-1], rng.integers(ink_mask.shape[1]), axis=1)
    result = ink_mask.copy()
    for view, source, margin in ((result, neighbor, top), (result[::-1], neighbor[::-1], len(ink_mask) - bottom)):
        row_count = min(margin - _CLEARANCE_PIXELS, (bottom - top) // 4)
        if row_count >= 2 and rng.random() < 0.75:
            strip = source[-row_count:]
            _, labels = cv2.connectedComponents((strip >= _FAINT_INK_THRESHOLD).astype(np.uint8))
            view[:row_count] = np.where(np.isin(labels, labels[0][labels[0] > 0]), strip, 0)
    return result


def fade_ink(ink_mask: InkMask, rng: np.random.Generator) -> InkMask:
    """Reduce the ink coverage in random patches."""
    height, width = ink_mask.shape
    patches = rng.random((8, 2 + 8 * width // height), np.float32)
    return np.asarray(ink_mask * cv2.resize(1 - rng.uniform(0.1, 0.35) * patches, (width, height)), np.uint8)


def add_borders(ink_mask: InkMask, rng: np.random.Generator) -> InkMask:
    """Add the borders of a form field. They span the whole image, so that none resembles a letter."""
    borders = np.zeros_like(ink_mask)
    intensity = rng.integers(90, 230)
    for side in range(4):
        margin = find_ink_span(np.rot90(ink_mask, side), axis=0, threshold=_FAINT_INK_THRESHOLD)[0] - _CLEARANCE_PIXELS
        if margin >= 2 and rng.random() < 0.7:
            offset = int(rng.integers(min(margin - 1, 4)))
            np.rot90(borders, side)[offset : offset + rng.integers(1, 3)] = intensity
    return _blend_masks(ink_mask, borders)


def add_ruled_lines(ink_mask: InkMask, rng: np.random.Generator) -> InkMask:
    """Add a dotted line, a grid or a solid baseline."""
    height, width = ink_mask.shape
    ruling = np.zeros_like(ink_mask)
    dotted_row = find_ink_span(ink_mask, axis=0, threshold=_FAINT_INK_THRESHOLD)[1] + 2
    uniform_sample = rng.random()
    if uniform_sample < 0.35 and dotted_row < height:  # below the text, where dots do not resemble diacritics
        period = int(rng.integers(4, 8))
        ruling[dotted_row : dotted_row + 2, np.arange(width) % period < 2] = rng.integers(70, 170)
    elif uniform_sample < 0.55:
        step = round(height * rng.uniform(0.25, 0.5))
        ruling[rng.integers(step) :: step] = ruling[:, rng.integers(step) :: step] = rng.integers(15, 45)
    else:
        cumulative_ink = np.cumsum(ink_mask.sum(axis=1, dtype=np.int64))
        baseline = int(np.searchsorted(cumulative_ink, 0.9 * cumulative_ink[-1])) + int(rng.integers(0, 4))
        ruling[min(baseline, height - 1)] = rng.integers(30, 80)
    return _blend_masks(ink_mask, ruling)


def sample_ink_color(config: AugmentConfig, rng: np.random.Generator) -> np.ndarray:
    """Return a (3,) RGB color near one of `config.inks`, or near black or gray."""
    ink_colors = config.inks if rng.random() < config.coloured_ink else BLACK_INK_COLORS
    return np.asarray(choose_random(rng, ink_colors) + rng.uniform(-10, 10, 3))


def apply_colors(
    ink_mask: InkMask, paper_color: np.ndarray, ink_color: np.ndarray, rng: np.random.Generator
) -> ImageArray:
    """Map the coverage in `ink_mask` to RGB colors from `paper_color` to `ink_color`, with a random gamma."""
    coverage = np.linspace(0, 1, 256)[:, None, None] ** rng.uniform(0.7, 1.1)  # (256, 1, 1)
    palette = np.clip(paper_color + (ink_color - paper_color) * coverage, 0, 255).astype(np.uint8)  # (256, 1, 3)
    return np.asarray(cv2.applyColorMap(ink_mask, palette), np.uint8)


def colorize_mask(ink_mask: InkMask, rng: np.random.Generator, config: AugmentConfig) -> ImageArray:
    """Convert `ink_mask` to an RGB image with random paper and ink colors. Tinted paper also gets a texture."""
    paper_color = np.full(3, 255.0)
    if is_tinted := rng.random() < config.tinted_paper:
        paper_color = choose_random(rng, config.papers) + rng.uniform(-3, 3, 3) + rng.uniform(-8, 8)
    image = apply_colors(ink_mask, paper_color, sample_ink_color(config, rng), rng)
    if not is_tinted:
        return image
    fibers = _sample_grid(ink_mask.shape, 2, rng)
    stains = cv2.resize(_sample_grid(ink_mask.shape, 24, rng), fibers.shape[::-1])
    return _darken_image(image, rng.uniform(0, 0.04) * fibers + rng.uniform(0, 0.04) * stains)


def add_uneven_lighting(image: ImageArray, rng: np.random.Generator) -> ImageArray:
    """Darken `image` by a smooth random field."""
    return _darken_image(image, rng.uniform(0.08, 0.3) * _sample_grid(image.shape, 4 * image.shape[0], rng))


def blur_image(image: ImageArray, sigma: float) -> ImageArray:
    """Apply a Gaussian blur. `cv2.GaussianBlur` rounds differently, which would change the output of existing seeds."""
    kernel = np.exp(-0.5 * ((np.arange(_BLUR_KERNEL_SIZE) - _BLUR_KERNEL_SIZE // 2) / sigma) ** 2)
    kernel /= kernel.sum()
    return np.asarray(cv2.sepFilter2D(image, -1, kernel, kernel), np.uint8)


def add_noise(image: ImageArray, rng: np.random.Generator) -> ImageArray:
    """Add gray Gaussian noise from a precomputed table, as sampling it would take longer than all other transforms."""
    start = rng.integers(_NOISE_TABLE_LENGTH // 2)
    noise = np.resize(_build_noise_table()[start : start + image[..., 0].size], image.shape[:2])
    gray = cv2.convertScaleAbs(noise, alpha=rng.uniform(*_NOISE_STD_RANGE), beta=128)
    return np.asarray(cv2.addWeighted(image, 1, cv2.cvtColor(gray, cv2.COLOR_GRAY2RGB), 1, -128), np.uint8)


@cache
def _build_noise_table() -> np.ndarray:
    return create_rng(0, "noise").standard_normal(_NOISE_TABLE_LENGTH, np.float32)


def _blend_masks(ink_mask: InkMask, overlay: InkMask) -> InkMask:
    return np.asarray(cv2.add(ink_mask, cv2.multiply(overlay, 255 - ink_mask, scale=1 / 255)), np.uint8)


def _sample_grid(shape: tuple[int, ...], spacing: int, rng: np.random.Generator) -> np.ndarray:
    """Return uniform values in [0, 1), one for about every `spacing` pixels along both axes of `shape`."""
    return rng.random((2 + shape[0] // spacing, 2 + shape[1] // spacing), np.float32)


def _darken_image(image: ImageArray, attenuation: np.ndarray) -> ImageArray:
    """Multiply `image` by 1 - `attenuation`, which is resized to match it."""
    gain = cv2.resize(cv2.convertScaleAbs(attenuation, alpha=-255, beta=255), image.shape[1::-1])
    return np.asarray(cv2.multiply(image, cv2.cvtColor(gain, cv2.COLOR_GRAY2RGB), scale=1 / 255), np.uint8)
