"""The augmentation chain from a rendered line to JPEG bytes: geometry, then image transforms, then encoding."""

import math
import random
from collections.abc import Callable, Sequence
from functools import partial

import cv2
import numpy as np

from handwriting.augment import transforms
from handwriting.augment.background import Background, TextArea, draw_background, sample_background, sample_margins
from handwriting.augment.background_measurement import resolve_backgrounds
from handwriting.augment.config import AugmentConfig
from handwriting.image.ops import find_ink_span, resize
from handwriting.types import ImageArray, InkMask, RenderedLine, WordBox, WordSpan
from handwriting.utils.rng import create_rng, sample_seed

_MIN_WIDTH_PER_CHARACTER = 10 / 64  # in image heights; with less, CTC has too few frames for the label
_MAX_TILT_OFFSET = 0.2  # in line heights, so that a long tilted line is not scaled down too far
_MIN_BILINEAR_SCALE = 0.7
_FULL_DRIFT_ASPECT_RATIO = 10  # shorter lines drift proportionally less
_MAX_BLUR_SIGMA = 0.8  # at a height of 64 pixels; more would fill in a hook or merge stacked diacritics

type _TransformChain = list[tuple[float, Callable[[np.ndarray, np.random.Generator], np.ndarray]]]  # with probabilities


class Augmenter:
    """Converts rendered lines to RGB images of `height` pixels. Each result depends only on its line and seed."""

    def __init__(self, config: AugmentConfig, height: int) -> None:
        self._config, self._height = resolve_backgrounds(config), height

    def augment_lines(
        self, lines: Sequence[RenderedLine], seeds: Sequence[int]
    ) -> list[tuple[ImageArray, tuple[WordBox, ...]]]:
        """Return the image and the word boxes of each line."""
        # Running each step over the whole batch is faster than running all steps for each line.
        rngs = [np.random.default_rng(seed) for seed in seeds]
        backgrounds = [sample_background(self._config, self._height, rng) for rng in rngs]
        areas = [background.text_area if background else None for background in backgrounds]
        warped = list(map(partial(augment_geometry, self._config, self._height), lines, rngs, areas, strict=True))
        return [
            (self._apply_transforms(ink_mask, background, rng, seed), word_boxes)
            for (ink_mask, word_boxes), background, rng, seed in zip(warped, backgrounds, rngs, seeds, strict=True)
        ]

    def render_image(self, line: RenderedLine, seed: int) -> ImageArray:
        """Return the augmented image of one line."""
        return self.augment_lines([line], [seed])[0][0]

    def encode_jpeg(self, image: ImageArray, seed: int) -> bytes:
        """Encode `image` at a random quality. This is also the JPEG augmentation, so no image is compressed twice."""
        quality = int(create_rng(seed, "jpeg").integers(*self._config.jpeg_quality, endpoint=True))
        _, encoded = cv2.imencode(".jpg", cv2.cvtColor(image, cv2.COLOR_RGB2BGR), [cv2.IMWRITE_JPEG_QUALITY, quality])
        return encoded.tobytes()

    def _apply_transforms(
        self, image: np.ndarray, background: Background | None, rng: np.random.Generator, seed: int
    ) -> ImageArray:
        # The two discarded draws from `selection_rng` keep the output for a seed identical to that of earlier releases.
        config, selection_rng = self._config, random.Random(seed)
        selection_rng.random()

        def apply_random_blur(image: ImageArray, _: np.random.Generator) -> ImageArray:
            max_sigma = _MAX_BLUR_SIGMA * self._height / 64
            sigma = selection_rng.uniform(max_sigma / 2, max_sigma)
            selection_rng.randrange(1)
            return transforms.blur_image(image, sigma)

        paper_chain: _TransformChain = [
            (config.borders, transforms.add_borders),
            (config.rules, transforms.add_ruled_lines),
            (1, partial(transforms.colorize_mask, config=config)),
        ]
        if background:
            paper_chain = [(1, partial(draw_background, background=background, config=config))]
        chain: _TransformChain = [
            (config.neighbours, transforms.add_neighbor_lines),
            (config.fading, transforms.fade_ink),
            *paper_chain,
            (config.lighting, transforms.add_uneven_lighting),
            (config.blur, apply_random_blur),
            (config.noise, transforms.add_noise),
        ]
        for probability, transform in chain:
            if probability >= 1 or (probability > 0 and selection_rng.random() < probability):
                image = transform(image, rng)
        return image


def render_blank_paper(height: int, width: int, rng: np.random.Generator) -> ImageArray:
    """Return an RGB image of tinted paper, with random ruled lines and lighting."""
    chain: _TransformChain = [
        (0.4, transforms.add_ruled_lines),
        (1, partial(transforms.colorize_mask, config=AugmentConfig(tinted_paper=1, coloured_ink=0.5))),
        (0.5, transforms.add_uneven_lighting),
    ]
    image: np.ndarray = np.zeros((height, width), np.uint8)
    for probability, transform in chain:
        if random.Random(seed := sample_seed(rng)).random() < probability:
            image = transform(image, np.random.default_rng(seed))
    return image


def augment_geometry(
    config: AugmentConfig, height: int, line: RenderedLine, rng: np.random.Generator, area: TextArea | None = None
) -> tuple[InkMask, tuple[WordBox, ...]]:
    """Tilt, scale and pad `line` to `height` pixels, uncropped and within `area`. Return its mask and word boxes."""
    area = area or TextArea(1, height - 1)
    source_height, source_width = line.ink_mask.shape
    ink_mask = _shift_columns(line.ink_mask, _sample_baseline_offsets(source_height, source_width, config, rng))
    text_height = min(round(height * rng.uniform(*config.fill)), area.bottom - area.top)
    width = round(source_width * text_height / len(ink_mask) * rng.uniform(0.92, 1.1))
    width = max(width, math.ceil(len(line.text) * _MIN_WIDTH_PER_CHARACTER * height))
    if _MIN_BILINEAR_SCALE < text_height / len(ink_mask) < 1:  # four times as fast as area averaging, and as good here
        ink_mask = np.asarray(cv2.resize(ink_mask, (width, text_height)), np.uint8)
    else:
        ink_mask = resize(ink_mask, width, text_height)
    x_scale, top = ink_mask.shape[1] / source_width, int(rng.integers(area.top, area.bottom - text_height + 1))
    left, right = area.margins or sample_margins(config, height, rng).astype(int).tolist()
    bottom = height - text_height - top
    ink_mask = np.asarray(cv2.copyMakeBorder(ink_mask, top, bottom, left, right, cv2.BORDER_CONSTANT), np.uint8)
    return ink_mask, tuple(_compute_word_box(ink_mask, word, x_scale, left) for word in line.words)


def _sample_baseline_offsets(height: int, width: int, config: AugmentConfig, rng: np.random.Generator) -> np.ndarray:
    """Return the downward offset of each column, in pixels, from page tilt and baseline drift."""
    x, slope = np.linspace(0, 1, width), math.tan(math.radians(rng.uniform(*config.tilt)))
    offsets = x * np.clip(slope * width, -_MAX_TILT_OFFSET * height, _MAX_TILT_OFFSET * height)
    if rng.random() < config.drift:
        curve = rng.choice((-1, 1)) * x + rng.uniform(-1.5, 1.5) * x * (1 - x)
        offsets += curve * rng.uniform(0.15, 0.75) * min(height, width / _FULL_DRIFT_ASPECT_RATIO)
    return np.asarray(offsets)


def _shift_columns(ink_mask: InkMask, offsets: np.ndarray) -> InkMask:
    """Move each column down by its offset in pixels, enlarging the canvas as needed."""
    if np.ptp(offsets) < 1:
        return ink_mask
    y, x = np.indices((len(ink_mask) + math.ceil(np.ptp(offsets)), ink_mask.shape[1]), np.float32)
    y -= (offsets - offsets.min()).astype(np.float32)
    shifted = np.asarray(cv2.remap(ink_mask, x, y, cv2.INTER_LINEAR), np.uint8)
    top, bottom = find_ink_span(shifted, axis=0, threshold=1)
    top_margin = max(1, len(ink_mask) - (bottom - top))  # a line without ascenders keeps the space for them
    return shifted[max(0, top - top_margin) : bottom + 1] if bottom else ink_mask


def _compute_word_box(ink_mask: InkMask, word: WordSpan, x_scale: float, left_margin: int) -> WordBox:
    start = max(0, math.floor(word.left * x_scale) + left_margin)
    left, top, width, height = cv2.boundingRect(ink_mask[:, start : math.ceil(word.right * x_scale) + left_margin])
    return WordBox(word.text, (start + left, top, start + left + width, top + height))
