"""Synthetic training lines: pen writers from neat to sloppy, and typeset fonts. Each line has a different writer."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import batched
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image, ImageDraw

from handwriting.image.normalization import deskew, normalize_line
from handwriting.image.ops import has_writing, remap
from handwriting.pen.config import PenConfig
from handwriting.pen.fonts import Font, list_font_files, load_font
from handwriting.pen.generator import Pen
from handwriting.text.config import TextConfig
from handwriting.types import InkMask, LineRequest
from handwriting.unicode import strip_marks
from handwriting.utils.rng import choose_random, create_rng, sample_seed
from handwriting.utils.storage import compute_file_digest, get_file_version
from models.data.lines import CHUNK_LINE_COUNT, LineSet, load_or_render
from models.data.text import LineTextSampler

_FONT_SIZE = 56
_VARIED_PEN_OVERRIDES = {
    "slant": (-0.3, 0.7),
    "letter_width": (0.75, 1.9),
    "stroke_width": (0.1, 0.25),
    "ascender": (1.5, 3),
    "descender": (0.6, 2),
    "letter_gap": (0, 0.35),
    "word_gap": (0.9, 3),
    "looseness": (0, 1.2),
}
_FONT_PEN_OVERRIDES = _VARIED_PEN_OVERRIDES | {"font_share": 0.8, "looseness": (0, 0.8)}
# Chunks cycle through these overrides of the recipe's pen config. None selects typeset lines.
_CHUNK_OVERRIDES: tuple[dict[str, Any] | None, ...] = (
    _VARIED_PEN_OVERRIDES,
    {},
    None,
    _VARIED_PEN_OVERRIDES,
    _FONT_PEN_OVERRIDES,
)


def _typeset_line(text: str, font: Font, rng: np.random.Generator) -> tuple[InkMask, str]:
    """Return `text` in `font` with irregular gaps and shapes, and its label without the font's missing glyphs."""

    def find_substitute(character: str) -> str:
        return next(filter(font.can_typeset, (character, strip_marks(character))), "")

    words = re.sub(r"\S", lambda match: find_substitute(match[0]), text).split()
    face, gap = font.face.font_variant(size=_FONT_SIZE), _FONT_SIZE * rng.uniform(0.3, 0.75)
    starts = np.cumsum([_FONT_SIZE, *(face.getlength(word) + gap * rng.uniform(0.8, 1.25) for word in words)])
    image = Image.new("L", (int(starts[-1]) + _FONT_SIZE, 3 * _FONT_SIZE))
    for word, start in zip(words, starts.tolist(), strict=False):
        ImageDraw.Draw(image).text((start, 2 * _FONT_SIZE + rng.normal(0, 1.2)), word, 255, face, anchor="ls")
    size = round(image.width * rng.uniform(0.85, 1.35)), image.height
    knots = rng.normal(0, rng.uniform(0.5, 1.8), (8, size[0] // 22 + 2, 2)).astype(np.float32)
    field = np.asarray(cv2.resize(knots, size, interpolation=cv2.INTER_CUBIC), np.float32)
    x = field[..., 0] + np.linspace(0, image.width, size[0], dtype=np.float32)
    y = field[..., 1] + np.arange(size[1], dtype=np.float32)[:, None]
    return remap(np.asarray(image), x, y, cv2.INTER_LINEAR), " ".join(words)


@lru_cache(maxsize=1)
def _build_text_sampler(serialized_text_configs: tuple[str, ...], alphabet: str) -> LineTextSampler:
    return LineTextSampler(list(map(TextConfig.model_validate_json, serialized_text_configs)), alphabet)


@dataclass(frozen=True, slots=True)
class _ChunkRenderer:
    serialized_text_configs: tuple[str, ...]
    alphabet: str
    pen_config: PenConfig
    font_paths: list[Path]
    seed: int

    def __call__(self, line_indices: tuple[int, ...]) -> LineSet:
        chunk_index = line_indices[0] // CHUNK_LINE_COUNT
        rng = create_rng(self.seed, "training lines", chunk_index)
        text_sampler = _build_text_sampler(self.serialized_text_configs, self.alphabet)
        texts = [text_sampler.sample_line(rng) for _ in line_indices]
        # Analyzing a font takes as long as writing many lines, so a chunk uses few.
        font_paths = [choose_random(rng, self.font_paths) for _ in range(10)]
        overrides = _CHUNK_OVERRIDES[chunk_index % len(_CHUNK_OVERRIDES)]
        if overrides is None:
            lines = [_typeset_line(text, load_font(choose_random(rng, font_paths)), rng) for text in texts]
        else:
            fonts = font_paths[:2] if overrides is _FONT_PEN_OVERRIDES else ()
            pen = Pen(self.pen_config.model_copy(update=overrides | {"fonts": fonts}))
            if not all(map(pen.supports_text, texts)):
                pen = Pen(self.pen_config.model_copy(update=overrides))
            result = pen.generate([LineRequest(text, sample_seed(rng)) for text in texts])
            lines = [(line.ink_mask, line.text) for line in result.lines if line]
        return LineSet.from_lines(
            [
                (normalize_line(deskew(ink_mask)).ink_mask, text, f"synthetic-{index}")
                for index, (ink_mask, text) in zip(line_indices, lines, strict=True)
                if has_writing(ink_mask)
            ]
        )


def get_text_file_versions(text_configs: Sequence[TextConfig]) -> list[str]:
    """Return a value for each text file of `text_configs` that changes with its contents."""
    return [
        get_file_version(path)
        for config in text_configs
        for source in (config, *config.sources)
        if not hasattr(source, "corpus")  # the files of an NLTK corpus are names, not paths
        for path in getattr(source, "files", ())
    ]


def load_synthetic_lines(
    text_configs: Sequence[TextConfig], alphabet: str, pen_config: PenConfig, line_count: int, seed: int
) -> LineSet:
    """Return about `line_count` lines over the characters of `alphabet` that the pen supports."""
    alphabet = "".join(sorted(filter(Pen(pen_config).supports_character, {*alphabet, " "})))
    serialized_text_configs = tuple(config.model_dump_json() for config in text_configs)
    font_paths = list_font_files(pen_config.fonts)
    inputs = [
        serialized_text_configs,
        get_text_file_versions(text_configs),
        alphabet,
        pen_config.model_dump_json(exclude={"fonts"}),
        list(map(compute_file_digest, font_paths)),
        line_count,
        seed,
    ]
    renderer = _ChunkRenderer(serialized_text_configs, alphabet, pen_config, font_paths, seed)
    chunks = list(batched(range(line_count), CHUNK_LINE_COUNT, strict=False))
    return load_or_render("Writing synthetic lines", inputs, renderer, chunks)
