"""All glyphs available to the pen: the built-in ones from shapes.yaml and hurried.yaml, and those from fonts."""

import unicodedata
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Literal

import numpy as np
import yaml
from scipy.interpolate import CubicSpline

from handwriting.pen.fonts import list_font_files, load_font
from handwriting.pen.glyph import Glyph, Points, build_glyph, resample_stroke
from handwriting.unicode import find_complex_script_characters, split_letter
from handwriting.utils.storage import StoragePath

type _Section = Literal["print", "script", "marks", "hurried", "endings"]


class GlyphLibrary:
    """The built-in glyph variants of each character, with the packaged fonts and those in `font_directories`."""

    def __init__(self, font_directories: Sequence[StoragePath]) -> None:
        self.fonts = [load_font(path) for path in list_font_files(font_directories)]
        self.printed = load_builtin_shapes("print")
        self.script = load_builtin_shapes("script")
        self.marks = load_builtin_shapes("marks")
        self.simplified = load_builtin_shapes("hurried")
        self.word_final = load_builtin_shapes("endings")

    def list_font_glyphs(self, base: str) -> list[Glyph]:
        """Return the glyph of `base` from each font that has a usable one."""
        return [glyph for font in self.fonts if (glyph := font.get_glyph(base))]

    def supports_character(self, character: str) -> bool:
        """Return whether there are glyphs for the base and all marks of `character`."""
        if character == " ":
            return True
        if unicodedata.category(character)[0] in "MCZ" or find_complex_script_characters(character):
            return False
        base, *marks = list(split_letter(character))
        has_base = base in self.printed or any(font.get_glyph(base) for font in self.fonts)
        return has_base and all(mark in self.marks for mark in marks)


@cache
def load_builtin_shapes(section: _Section) -> dict[str, list[Glyph]]:
    """Return the glyph variants of each character in `section` of the YAML files."""
    return {
        character: [
            build_glyph(character, list(map(_parse_stroke, variant.split("|"))), has_stroke_order=True)
            for variant in variants
        ]
        for character, variants in _read_shape_files()[section].items()
    }


@cache
def _read_shape_files() -> dict[_Section, dict[str, list[str]]]:
    paths = (Path(__file__).with_name(name) for name in ("shapes.yaml", "hurried.yaml"))
    return {section: shapes for path in paths for section, shapes in yaml.safe_load(path.read_bytes()).items()}


def _parse_stroke(notation: str) -> Points:
    segments: list[list[complex]] = [[]]
    for token in notation.split():
        x, y = token.rstrip("!").split(",")
        segments[-1].append(complex(float(x), float(y)) / 10)
        if token.endswith("!"):
            segments.append([segments[-1][-1]])
    return np.concatenate([_interpolate_spline(knots) for knots in segments])


def _interpolate_spline(knots: list[complex]) -> Points:
    # Centripetal parameterization prevents overshoot at tight turns.
    times = np.concatenate([[0], np.cumsum(np.abs(np.diff(knots)) ** 0.5)])
    return resample_stroke(CubicSpline(times, knots, bc_type="natural")(np.linspace(0, times[-1], 12 * len(knots))))
