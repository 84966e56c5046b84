"""The Emuru paper's training data: lines that are typeset in a font and composited on a background.

Unlike in the paper, a line never loses a character of its label to a missing glyph or to cropping.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from PIL import Image, ImageDraw
from scipy.interpolate import RBFInterpolator

from handwriting.augment.augmenter import render_blank_paper
from handwriting.image.ops import HEIGHT, fill_height, remap
from handwriting.pen.fonts import Font
from handwriting.text.vocabulary import compute_rarity_weights
from handwriting.types import ImageArray, InkMask
from handwriting.utils.errors import UserError
from handwriting.utils.rng import choose_weighted_index

_MARGIN_PIXELS = 20
_END_PADDING_PIXELS = 96  # blank columns after every line, from which a model learns to stop
_MAX_WORD_ATTEMPTS = 2000  # per font


@dataclass(frozen=True, slots=True)
class FontLineConfig:
    """The size of font lines. A higher `rarity_exponent` favors words with rare characters."""

    word_count_range: tuple[int, int]
    width: int
    rarity_exponent: float
    is_distorted: bool = True


@dataclass(frozen=True, slots=True)
class FontLine:
    """A typeset line. `image` is RGB, and shows `ink_mask` on a background."""

    text: str
    font_index: int
    ink_mask: InkMask
    image: ImageArray


def _typeset_text(text: str, font: Font) -> InkMask:
    left, top, right, bottom = map(int, font.face.getbbox(text))
    image = Image.new("1", (right - left + 2 * _MARGIN_PIXELS, bottom - top + 2 * _MARGIN_PIXELS))
    ImageDraw.Draw(image).text((_MARGIN_PIXELS - left, _MARGIN_PIXELS - top), text, 1, font.face)
    return np.asarray(image.convert("L"))


def _warp_ink(ink_mask: InkMask, rng: np.random.Generator) -> InkMask:
    """Apply a thin-plate spline with 5 x 2 knots and, with probability 0.5, a rotation of up to 3 degrees."""
    angle = np.radians(rng.uniform(-3, 3))
    slope = np.tan(angle) if rng.random() < 0.5 else 0.0
    half_size = np.array(ink_mask.shape[::-1]) / 2
    knots = np.stack(np.meshgrid(np.linspace(-1, 1, 5), [-1, 1]), axis=-1).reshape(-1, 2)
    displaced_knots = knots + rng.normal(0, 0.05, knots.shape).clip(-0.1, 0.1)
    targets = displaced_knots * half_size @ np.array([[1, slope], [-slope, 1]])  # pixels from the center
    extent = np.abs(targets).max(axis=0) + _MARGIN_PIXELS
    grid = np.stack(np.meshgrid(np.linspace(-1, 1, 64), np.linspace(-1, 1, 8)), axis=-1) * extent
    spline = RBFInterpolator(targets / half_size, (knots + 1) * half_size)
    sources = spline(grid.reshape(-1, 2) / half_size).reshape(grid.shape)
    mapping = cv2.resize(sources.astype(np.float32), (2 * extent).astype(int).tolist())
    return remap(ink_mask, mapping[..., 0], mapping[..., 1], cv2.INTER_LINEAR)


def _sample_background(width: int, rng: np.random.Generator) -> ImageArray:
    if rng.random() < 0.1:
        return np.full((HEIGHT, width, 3), 255, np.uint8)
    paper = render_blank_paper(HEIGHT, width, rng)
    return np.ascontiguousarray(paper[:: rng.choice([-1, 1])])


class FontLineSampler:
    """Samples lines of random `words` in random `fonts`."""

    def __init__(self, fonts: Sequence[Font], words: Sequence[str], config: FontLineConfig) -> None:
        self._fonts = fonts
        self._words = list(words)
        self._config = config
        self._cumulative_weights = np.cumsum(compute_rarity_weights(self._words, config.rarity_exponent))

    def sample_line(self, rng: np.random.Generator) -> FontLine:
        """Return a line of the configured width. Words that do not fit are dropped from both image and label."""
        width = self._config.width
        max_ink_width = width - _END_PADDING_PIXELS
        font_index, words = self._sample_font_and_words(rng)
        while True:
            ink_mask = self._render_ink(" ".join(words), self._fonts[font_index], rng)
            fitting_fraction = max_ink_width / ink_mask.shape[1]
            if fitting_fraction >= 1 or len(words) == 1:
                break
            words = words[: max(1, int(len(words) * fitting_fraction))]
        resized = cv2.resize(ink_mask, (min(ink_mask.shape[1], max_ink_width), HEIGHT))
        ink_mask = np.pad(resized * rng.uniform(0.5, 1), ((0, 0), (0, width - resized.shape[1]))).astype(np.uint8)
        image = _sample_background(width, rng) * (1 - ink_mask[..., None] / 255) * rng.uniform(0.95, 1, 3)
        return FontLine(" ".join(words), font_index, ink_mask, image.astype(np.uint8))

    def iterate_lines(self, rng: np.random.Generator) -> Iterator[FontLine]:
        """Yield an infinite stream of lines."""
        while True:
            yield self.sample_line(rng)

    def _render_ink(self, text: str, font: Font, rng: np.random.Generator) -> InkMask:
        ink_mask = _typeset_text(text, font)
        if self._config.is_distorted:
            ink_mask = _warp_ink(ink_mask, rng)
        if rng.random() < 0.5:
            ink_mask = np.asarray(cv2.GaussianBlur(ink_mask, (3, 3), 0), np.uint8)
        if rng.random() < 0.1:
            ink_mask = np.asarray(cv2.erode(ink_mask, np.ones((2, 2), np.uint8)), np.uint8)
        return fill_height(ink_mask)

    def _sample_font_and_words(self, rng: np.random.Generator) -> tuple[int, list[str]]:
        word_count = int(rng.integers(*self._config.word_count_range, endpoint=True))
        for font_index in rng.permutation(len(self._fonts)).tolist():
            words: list[str] = []
            for _ in range(_MAX_WORD_ATTEMPTS):
                word = self._words[choose_weighted_index(rng, self._cumulative_weights)]
                if all(map(self._fonts[font_index].can_typeset, word)):
                    words.append(word)
                if len(words) == word_count:
                    return font_index, words
        raise UserError("no font has the letters of the recipe's words; add fonts that do with --fonts")
