"""The pen generator, which also renders training data for the neural models."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import override

import numpy as np

from handwriting.image.ops import BASELINE, HEIGHT, X_HEIGHT
from handwriting.pen.config import PenConfig
from handwriting.pen.diacritics import MARKS_NOT_ABOVE
from handwriting.pen.glyph_library import GlyphLibrary
from handwriting.pen.rasterizer import rasterize_strokes
from handwriting.pen.style import WriterStyle
from handwriting.pen.trajectory import Trajectory, build_trajectories
from handwriting.types import GenerationResult, GenerationStats, Generator, InkMask, LineRequest, RenderedLine, WordSpan
from handwriting.unicode import split_letter
from handwriting.utils.rng import create_rng

_CANVAS_MARGIN_PIXELS = 3


@dataclass(frozen=True, slots=True)
class AlignedText:
    """Text on the canonical canvas, with the position of each character."""

    ink_mask: InkMask
    letter_spans: np.ndarray  # (characters, 2): left and right in pixels


class Pen(Generator):
    """Renders lines of `height` pixels. The seed of a line selects its writer style from `config`."""

    name = "pen"
    needs_style = False

    def __init__(self, config: PenConfig, height: int = HEIGHT) -> None:
        self._config, self._height = config, height
        self._library = GlyphLibrary(config.fonts)
        self._is_supported = cache(self._library.supports_character)

    @override
    def supports_character(self, character: str) -> bool:
        return self._is_supported(character)

    @override
    def generate(self, requests: Sequence[LineRequest]) -> GenerationResult:
        word_count = sum(len(request.text.split()) for request in requests)
        return GenerationResult(list(self._render_lines(requests)), GenerationStats(attempted=word_count))

    def sample_style(self, seed: int) -> WriterStyle:
        """Return the writer style that `seed` selects."""
        return WriterStyle(seed, self._library, self._config)

    def render_line(self, text: str, seed: int) -> RenderedLine:
        """Render `text` in the style that `seed` selects."""
        return self._render_lines([LineRequest(text, seed)])[0]

    def render_on_canvas(self, text: str, style: WriterStyle, rng: np.random.Generator) -> AlignedText:
        """Render `text` at the canonical baseline and x-height. Strokes that would not fit are compressed."""
        capital_marks = (mark for letter in text if letter.isupper() for mark in split_letter(letter)[1:])
        if text.isupper() or any(mark not in MARKS_NOT_ABOVE for mark in capital_marks):
            style = style.with_short_capitals()
        [trajectory] = build_trajectories([text], [style], [rng], baseline_drift=0)
        scale = X_HEIGHT * style.canvas_scale
        x, y = trajectory.points.real, trajectory.points.imag * style.vertical_scale
        margin = max(3, 1.5 + 0.6 * style.stroke_width * scale)  # pixels
        max_y, min_y = (BASELINE - margin) / scale, (BASELINE + margin - HEIGHT) / scale
        y = np.interp(y, [min(y.min(), min_y), 0, 1, max(y.max(), max_y)], [min_y, 0, 1, max_y])
        x_offset = _CANVAS_MARGIN_PIXELS + rng.uniform(0, 2) - x.min() * scale
        points = x * scale + x_offset + 1j * (BASELINE - y * scale)
        shape = HEIGHT, math.ceil(points.real.max()) + _CANVAS_MARGIN_PIXELS
        ink_mask = rasterize_strokes(points, trajectory.stroke_lengths, shape, style, scale, rng)
        return AlignedText(ink_mask, trajectory.compute_letter_spans(len(text)) * scale + x_offset)

    def _render_lines(self, requests: Sequence[LineRequest]) -> list[RenderedLine]:
        texts = [request.text for request in requests]
        styles = [self.sample_style(request.seed) for request in requests]
        rngs = [create_rng(request.seed, "line") for request in requests]
        trajectories = build_trajectories(texts, styles, rngs, baseline_drift=1)
        return list(map(self._rasterize_line, texts, styles, trajectories, rngs, strict=True))

    def _rasterize_line(
        self, text: str, style: WriterStyle, trajectory: Trajectory, rng: np.random.Generator
    ) -> RenderedLine:
        """Rasterize `trajectory` onto a canvas that fits its bounding box."""
        x, y, margin = trajectory.points.real, trajectory.points.imag, style.stroke_width + 0.15
        # Always reserve the ascender height, so that "o" stays smaller than "O".
        top, bottom = max(y.max(), style.ascender) + margin, min(y.min(), -0.3) - margin
        scale = self._height / (top - bottom)
        points: np.ndarray = (x - x.min() + margin + 1j * (top - y)) * scale
        shape = self._height, math.ceil((np.ptp(x) + 2 * margin) * scale)
        ink_mask = rasterize_strokes(points, trajectory.stroke_lengths, shape, style, scale, rng)
        dot_radius = 0.7 * style.stroke_width * scale + 0.02 * self._height
        spans = (trajectory.compute_word_spans() - x.min() + margin) * scale + (-dot_radius, dot_radius)
        words = tuple(map(WordSpan, text.split(), *spans.T.tolist(), strict=True))
        return RenderedLine(text, ink_mask, self.name, f"pen-{style.seed}", words)
