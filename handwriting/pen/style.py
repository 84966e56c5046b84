"""The style of one synthetic writer, which is the same in all of that writer's lines. Lengths are in x-heights."""

from copy import copy
from typing import NamedTuple, Self

import numpy as np

from handwriting.pen.config import PenConfig
from handwriting.pen.glyph import Glyph, clamp
from handwriting.pen.glyph_library import GlyphLibrary
from handwriting.unicode import CIRCUMFLEX
from handwriting.utils.rng import choose_random, create_rng, sample_uniform, select_by_quantile

DISTORTION_TERM_COUNT = 8
GLYPH_VARIANT_COUNT = 16
NOISE_TABLE_LENGTH = 1 << 16
_SYMBOL_TABLE_SIZE = 128  # symbols whose code points are equal modulo this size share their random values


class Allograph(NamedTuple):
    """One writer's version of a letter or mark."""

    glyph: Glyph
    writer_bias: list[float]  # DISTORTION_TERM_COUNT standard normal values
    noise_offset: int  # an index into the stroke noise table of `deformation`


def compute_vertical_scale(ascender: float, accent_top: float) -> float:
    """Return the scale, at most 1, at which ascenders and accents fit on the canonical canvas.

    `accent_top` is measured from the x-height.
    """
    return min(1, 2.9 / max(ascender + 0.4, 1 + accent_top))


class WriterStyle:
    """Style parameters sampled from `config`. Checkpoints store the attribute names in `PARAMETER_RANGES`."""

    def __init__(self, seed: int, library: GlyphLibrary, config: PenConfig) -> None:
        rng = create_rng(seed, "writer")
        self.seed = seed
        self._library = library
        self._allographs: dict[tuple[str, bool], Allograph] = {}

        is_cursive = rng.random() < config.joined_share
        self._font = choose_random(rng, library.fonts)
        prefers_font = rng.random() < config.font_share
        self._font_rate = sample_uniform(rng, 0.5, 1) if prefers_font else sample_uniform(rng, 0, 0.15)
        # The fraction of cursive glyphs.
        self.script_use = sample_uniform(rng, 0.5, 1) if is_cursive else sample_uniform(rng, 0, 0.3)
        self.join_rate = sample_uniform(rng, 0.5, 1) if is_cursive else sample_uniform(rng, 0, 0.15)

        self.slant = sample_uniform(rng, *config.slant)
        self.letter_width = float(np.exp(sample_uniform(rng, *np.log(config.letter_width))))
        self.unsteadiness = sample_uniform(rng, *config.unsteadiness)
        self.ascender = sample_uniform(rng, *config.ascender)
        self.descender = sample_uniform(rng, *config.descender)
        self.capital_height = clamp(self.ascender + sample_uniform(rng, -0.1, 0.25), 1.75, max(2.5, self.ascender))
        self.digit_height = self.capital_height * sample_uniform(rng, 0.75, 0.98)

        # Thick strokes would fill in the loops of narrow letters.
        self.stroke_width = sample_uniform(rng, *config.stroke_width) * min(1, self.letter_width)
        self.pressure_variation = sample_uniform(rng, 0.05, 0.4)
        self.letter_gap = self.stroke_width + sample_uniform(rng, *config.letter_gap) * self.letter_width
        self.word_gap = self.letter_gap + sample_uniform(rng, *config.word_gap)

        self.accent_size = sample_uniform(rng, *config.accent_size)
        self.accent_lift = self.stroke_width + sample_uniform(rng, *config.accent_lift)
        self.accent_x_offset = sample_uniform(rng, -0.05, 0.35)
        self.stacks_tones = rng.random() < 0.35  # above the circumflex rather than beside it
        self.canvas_scale = sample_uniform(rng, 0.92, 1.12)

        self.haste = sample_uniform(rng, *config.haste)
        # The rightward offsets of tone marks and commas, and the flattening of the grave accent.
        self.tone_lag, self.comma_gap, self.flatness = (self.haste * rng.random(3)).tolist()
        self.rise = sample_uniform(rng, *config.rise)
        self.bend = sample_uniform(rng, *config.bend)
        self.angularity = sample_uniform(rng, *config.angularity)
        self.flourish = sample_uniform(rng, *config.flourish)
        self.accent_height = sample_uniform(rng, *config.accent_height)
        self.tail = sample_uniform(rng, *config.tail)

        # Narrow letters tolerate less deformation before they overlap.
        width_factor = clamp((self.letter_width - 0.6) / 0.55, 0, 1)
        self.looseness = sample_uniform(rng, *config.looseness) * (0.55 + 0.45 * width_factor)
        rates = (self.looseness * rng.uniform(0.3, 1, 3)).tolist()
        self._simplified_rate, self._word_final_rate, self.size_decay = rates
        self.letter_overlap = self.looseness * width_factor**2 * sample_uniform(rng, 0.3, 1)
        entry_stroke_length = min(1, 2 * self.looseness) * sample_uniform(rng, -0.5, 0.8)
        self.entry_stroke_length = entry_stroke_length if is_cursive else 0
        self.has_continuous_joins = rng.random() < 1.3 * self.looseness
        self.size_variation = self.looseness * sample_uniform(rng, 0.3, 1)
        # Spaces must stay wider than the gaps within words, and the loops of shrunken letters must stay open.
        self.word_gap = max(self.word_gap, self.letter_gap + (0.6 + 0.5 * self.looseness) * self.letter_width)
        self.stroke_width = min(self.stroke_width, (0.25 - 0.11 * self.looseness) * self.letter_width)

        # Sampled as tables, because creating an RNG for each symbol would take longer than rendering it.
        self._uniform_samples = rng.random((_SYMBOL_TABLE_SIZE, 10))
        self._writer_biases = rng.standard_normal((_SYMBOL_TABLE_SIZE, DISTORTION_TERM_COUNT))

    @property
    def vertical_scale(self) -> float:
        """The vertical scale of this style on the canonical canvas."""
        return compute_vertical_scale(self.ascender, self.accent_lift + self.accent_size * self.accent_height)

    def with_short_capitals(self) -> Self:
        """Return a copy in which capitals with accents fit on the canonical canvas."""
        style = copy(self)
        style.capital_height, style.accent_size = 1.8 / self.vertical_scale**0.5, min(self.accent_size, 1.25)
        style.accent_lift, style.accent_height = self.stroke_width + 0.15, 1
        return style

    def get_allograph(self, symbol: str, *, is_word_final: bool = False) -> Allograph:
        """Return this writer's version of `symbol`, which is a base character or a combining mark."""
        is_word_final = is_word_final and symbol in self._library.word_final
        if (key := (symbol, is_word_final)) not in self._allographs:
            row, library = ord(symbol) % _SYMBOL_TABLE_SIZE, self._library
            samples = self._uniform_samples[row].tolist()
            simplified_sample, simplified_quantile, final_sample, final_quantile, noise_quantile = samples[:5]
            if is_word_final and final_sample < self._word_final_rate:
                glyph = select_by_quantile(final_quantile, library.word_final[symbol])
            elif symbol in library.simplified and simplified_sample < self._simplified_rate:
                glyph = select_by_quantile(simplified_quantile, library.simplified[symbol])
            else:
                glyph = self._select_regular_glyph(symbol, samples[5:])
            noise_offset = int(noise_quantile * NOISE_TABLE_LENGTH)
            self._allographs[key] = Allograph(glyph, self._writer_biases[row].tolist(), noise_offset)
        return self._allographs[key]

    def get_variant_index(self, symbol: str) -> int:
        """Return the class label, below GLYPH_VARIANT_COUNT, of the glyph for `symbol`. Font glyphs have label 0."""
        library, glyph, half = self._library, self.get_allograph(symbol).glyph, GLYPH_VARIANT_COUNT // 2
        mark_start = half if symbol == CIRCUMFLEX and self.stacks_tones else 1
        for start, variants in ((1, library.printed), (half, library.script), (mark_start, library.marks)):
            for index, variant in enumerate(variants.get(symbol, [])[: half - 1], start):
                if variant is glyph:
                    return index
        return 0

    def _select_regular_glyph(self, symbol: str, uniform_samples: list[float]) -> Glyph:
        library = self._library
        font_sample, primary_font_sample, font_quantile, script_sample, variant_quantile = uniform_samples
        if symbol in library.marks:
            return select_by_quantile(variant_quantile, library.marks[symbol])
        if symbol not in library.printed:
            return self._font.get_glyph(symbol) or select_by_quantile(
                variant_quantile, library.list_font_glyphs(symbol)
            )
        if symbol.isalnum() and font_sample < self._font_rate:  # punctuation is too small to skeletonize well
            font = self._font if primary_font_sample < 0.7 else select_by_quantile(font_quantile, library.fonts)
            if glyph := font.get_glyph(symbol):
                return glyph
        script_rate = self.script_use if symbol.islower() else 0.5 * self.script_use
        is_script = symbol in library.script and script_sample < script_rate
        return select_by_quantile(variant_quantile, (library.script if is_script else library.printed)[symbol])
