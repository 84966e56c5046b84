"""Extract centerline glyphs from font files by skeletonization, rejecting glyphs that misrepresent their character."""

import logging
import unicodedata
from collections.abc import Mapping, Sequence
from functools import cache, cached_property, lru_cache
from importlib.metadata import distribution
from pathlib import Path
from string import ascii_letters

import cv2
import fontpkg
import numpy as np
from fontTools.ttLib import TTFont, TTLibError
from numpy.typing import NDArray
from PIL import ImageFont
from scipy import ndimage
from skimage.morphology import skeletonize

from handwriting.pen.font_validation import SYMBOL_LETTERS, FontValidator, Letters, RenderedLetter
from handwriting.pen.glyph import Glyph, Points, build_glyph, resample_stroke
from handwriting.unicode import strip_marks
from handwriting.utils.cache import fetch_local_path
from handwriting.utils.errors import UserError
from handwriting.utils.storage import StoragePath

logger = logging.getLogger(__name__)

PACKAGED_FAMILIES = ("Caveat", "Dancing Script", "Delius", "Indie Flower", "Kalam", "Shadows Into Light")
FONT_SUFFIXES = (".ttf", ".otf", ".ttc")  # the first font of a collection is used

_RENDER_SIZE = 128
_UNMAPPED_CHARACTER = "\U0010fffd"  # renders the font's .notdef glyph
_GREEK_FONT_PATH = "matplotlib/mpl-data/fonts/ttf/DejaVuSerif.ttf"
_X_HEIGHT_LETTERS = "acemnorsuvwxzi"
_ASCENDER_LETTERS = "bdhklt"
_DESCENDER_LETTERS = "gpqyj"
_CASE_DISTINCT_LETTERS = "abdeghnqr"  # their lowercase and uppercase shapes normally differ
_DIAGONALS = (1 + 1j, 1 - 1j, -1 + 1j, -1 - 1j)

type _Pixel = complex  # column + i * row


class Font:
    """A font file, with cached access to its bitmaps and centerline glyphs."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.face = ImageFont.truetype(path, _RENDER_SIZE, layout_engine=ImageFont.Layout.BASIC)
            with TTFont(path, lazy=True, fontNumber=0) as tables:
                self.mapped_characters = frozenset(map(chr, tables.getBestCmap() or ()))
        except (OSError, TTLibError) as error:
            raise UserError(f"{path}: not a readable font ({error}); remove or replace it") from None
        self._glyphs: dict[str, Glyph | None] = {}
        self._get_bitmap = lru_cache(maxsize=64)(self._render_bitmap)
        self._can_typeset: dict[str, bool] = {}

    def get_glyph(self, character: str) -> Glyph | None:
        """Return the centerline glyph of `character`, or None if the font has no usable one."""
        if character not in self._glyphs:
            strokes = self._extract_strokes(character) if self._is_usable(character) else []
            glyph = build_glyph(character, self._normalize_strokes(character, strokes)) if strokes else None
            self._glyphs[character] = glyph
        return self._glyphs[character]

    def can_typeset(self, character: str) -> bool:
        """Return whether the font renders `character` with its diacritics and in the correct case."""
        if character not in self._can_typeset:
            base, mask = strip_marks(character), self._get_bitmap(character)[0]
            lacks_marks = base != character and np.array_equal(mask, self._get_bitmap(base)[0])
            self._can_typeset[character] = self._has_ink(character) and not (lacks_marks or self._has_wrong_case(base))
        return self._can_typeset[character]

    def render_letters(self, substitutes: Mapping[str, str] | None = None) -> Letters:
        """Render the font's ASCII letters. A letter in `substitutes` gets the glyph of the character it maps to."""
        letters = {}
        for letter in ascii_letters:
            if self._has_ink(character := (substitutes or {}).get(letter, letter)):
                mask, corner = self._get_bitmap(character)
                letters[letter] = RenderedLetter(mask, int(corner.imag), self.face.getlength(character))
        return letters

    def _render_bitmap(self, character: str) -> tuple[NDArray[np.bool_], complex]:
        """Return the binary bitmap, and its top left corner relative to the origin on the baseline."""
        bitmap, (left, top) = self.face.getmask2(character, mode="L", anchor="ls")
        mask = np.frombuffer(bytes(bitmap), np.uint8).reshape(bitmap.size[::-1]) > 127
        return np.pad(mask, 2), complex(left - 2, top - 2)

    def _has_ink(self, character: str) -> bool:
        mask, notdef_mask = self._get_bitmap(character)[0], self._get_bitmap(_UNMAPPED_CHARACTER)[0]
        return character in self.mapped_characters and bool(mask.any()) and not np.array_equal(mask, notdef_mask)

    def _resembles_uppercase(self, letter: str) -> bool:
        if not (self._has_ink(letter) and self._has_ink(letter.upper())):
            return False
        masks = [self._get_bitmap(case)[0].astype(np.float32) for case in (letter, letter.upper())]
        lower, upper = (cv2.resize(mask, (12, 12), interpolation=cv2.INTER_AREA).ravel() for mask in masks)
        return bool(lower.std() > 0 and upper.std() > 0 and np.corrcoef(lower, upper)[0, 1] > 0.75)

    @cached_property
    def _small_caps_letters(self) -> str:
        return "".join(filter(self._resembles_uppercase, _CASE_DISTINCT_LETTERS))

    def _has_wrong_case(self, character: str) -> bool:
        return character.islower() and (character in self._small_caps_letters or len(self._small_caps_letters) >= 4)

    def _is_usable(self, character: str) -> bool:
        if not self._has_ink(character) or self._has_wrong_case(character):
            return False
        if character == "o":  # an o with an exit stroke resembles an a
            return len(self._extract_strokes(character)) == 1
        if character == "e":  # the skeleton of a filled loop resembles another letter
            return bool(ndimage.label(~self._get_bitmap(character)[0])[1] > 1)
        if character in "mn":  # an n with a low arch resembles an h
            points = np.concatenate(self._normalize_strokes(character, self._extract_strokes(character)))
            return bool(points.imag[points.real > np.median(points.real)].max(initial=0) > 0.85)
        return True

    def _extract_strokes(self, character: str) -> list[Points]:
        """Return the centerlines in pixels, with y pointing up from the baseline."""
        mask, corner = self._get_bitmap(character)
        if character in "ij":  # the dot is added later, as a diacritic
            labels, _ = ndimage.label(mask, np.ones((3, 3)))
            mask = labels == 1 + np.argmax(np.bincount(labels.ravel())[1:])
        return [np.conj(stroke + corner) for stroke in _extract_centerlines(mask)]

    @cached_property
    def _baseline_and_mean_line(self) -> tuple[float, float]:
        heights = [np.concatenate(self._extract_strokes(letter)).imag for letter in "acemnou" if self._has_ink(letter)]
        if not heights:
            return 0.0, 0.45 * _RENDER_SIZE
        return float(np.median([y.min() for y in heights])), float(np.median([y.max() for y in heights]))

    @cached_property
    def _slant(self) -> float:
        stems = [np.concatenate(self._extract_strokes(letter)) for letter in "lIHNU" if self._has_ink(letter)]
        return float(np.median([np.polyfit(stem.imag, stem.real, 1)[0] for stem in stems])) if stems else 0.0

    def _normalize_strokes(self, character: str, strokes: list[Points]) -> list[Points]:
        """Remove the slant and map heights to the standard proportions, so that fonts can be mixed."""
        baseline, mean_line = self._baseline_and_mean_line
        unit = mean_line - baseline
        heights = np.concatenate(strokes).imag
        low, high = float(heights.min()), float(heights.max())
        source_y, target_y = [low, high], [(low - baseline) / unit, (high - baseline) / unit]
        if character in _X_HEIGHT_LETTERS:
            target_y = [0, 1]
        elif character in _DESCENDER_LETTERS and low < baseline < high:
            source_y, target_y = [low, baseline, high], [-0.9, 0, 1]
        elif character in _ASCENDER_LETTERS and low < mean_line < high:
            source_y, target_y = [low, mean_line, high], [0, 1, 1.7 if character == "t" else 2]
        elif unicodedata.category(character) in ("Lu", "Nd") and high > max(low, baseline):
            bottom = max(low, baseline) if character in "GJQY" else low
            unit = (high - bottom) / 2
            target_y = [(low - bottom) / unit, 2]
        upright_x = [(stroke.real - self._slant * stroke.imag) / unit for stroke in strokes]
        mapped_y = [np.interp(stroke.imag, source_y, target_y) for stroke in strokes]
        return [resample_stroke(x + 1j * y) for x, y in zip(upright_x, mapped_y, strict=True)]


load_font = cache(Font)


def list_font_files(directories: Sequence[StoragePath]) -> list[Path]:
    """Return the packaged fonts, followed by the valid fonts in `directories`, whose entries may also be files."""
    paths = [Path(fontpkg.path(family)) for family in PACKAGED_FAMILIES]
    for directory in map(fetch_local_path, directories):
        if not directory.exists():
            raise UserError(f"{directory}: no such font directory; check the path")
        candidates = sorted(directory.rglob("*")) if directory.is_dir() else [directory]
        fonts = [path for path in candidates if path.suffix.lower() in FONT_SUFFIXES and not path.name.startswith(".")]
        if not fonts:
            raise UserError(f"{directory}: contains no .ttf, .otf or .ttc file; specify a directory of fonts")
        paths += filter(_validate_font, fonts)
    return paths


@cache
def _build_validator() -> FontValidator:
    packaged = [load_font(Path(fontpkg.path(family))).render_letters() for family in PACKAGED_FAMILIES]
    serif = Font(Path(str(distribution("matplotlib").locate_file(_GREEK_FONT_PATH))))
    return FontValidator(packaged, serif.render_letters(), serif.render_letters(SYMBOL_LETTERS))


@cache
def _validate_font(path: Path) -> bool:
    """Return whether the font is usable. If not, log a warning, once per process."""
    font, defect = load_font(path), "it is a symbol font"
    if font.mapped_characters:
        defect = _build_validator().describe_defect(font.render_letters())
    if defect:
        logger.warning("%s: skipped, because %s.", path, defect)
    return not defect


def _extract_centerlines(mask: NDArray[np.bool_]) -> list[Points]:
    """Return the skeleton of `mask` as strokes in pixel coordinates, without the spurs that appear at corners."""
    rows, columns = np.nonzero(skeletonize(mask))
    graph = _build_pixel_graph([complex(column, row) for column, row in zip(columns, rows, strict=True)])
    half_widths = ndimage.distance_transform_edt(mask)

    def is_spur(path: list[_Pixel]) -> bool:
        tip, root = sorted((path[0], path[-1]), key=lambda pixel: len(graph.get(pixel, ())))
        is_branch = len(graph.get(tip, ())) == 1 and len(graph[root]) > 2
        return is_branch and len(path) < 1.3 * half_widths[int(root.imag), int(root.real)]

    paths = _trace_paths(graph)
    return [_smooth_path(path) for path in [path for path in paths if not is_spur(path)] or paths]


def _build_pixel_graph(pixels: list[_Pixel]) -> dict[_Pixel, list[_Pixel]]:
    pixel_set = set(pixels)

    def list_neighbors(pixel: _Pixel) -> list[_Pixel]:
        # Omit diagonals that are reachable through a side, or every stair step would count as a junction.
        diagonals = [step for step in _DIAGONALS if pixel_set.isdisjoint([pixel + step.real, pixel + step.imag * 1j])]
        return [pixel + step for step in (1, -1, 1j, -1j, *diagonals) if pixel + step in pixel_set]

    return {pixel: list_neighbors(pixel) for pixel in pixels}


def _trace_paths(graph: dict[_Pixel, list[_Pixel]]) -> list[list[_Pixel]]:
    """Return the isolated pixels, then the paths between endpoints and junctions, then the remaining cycles."""
    unvisited = {pixel: list(neighbors) for pixel, neighbors in graph.items()}
    paths = [[pixel, pixel + 1] for pixel, neighbors in graph.items() if not neighbors]
    for start in sorted(graph, key=lambda pixel: len(graph[pixel]) == 2):
        while unvisited[start]:
            path = [start]
            while unvisited[path[-1]] and (len(path) == 1 or len(graph[path[-1]]) == 2):
                neighbor = unvisited[path[-1]].pop()
                unvisited[neighbor].remove(path[-1])
                path.append(neighbor)
            paths.append(path)
    return paths


def _smooth_path(path: list[_Pixel]) -> Points:
    stroke = ndimage.gaussian_filter1d(np.array(path, np.complex128), 2.0, mode="nearest")
    stroke[[0, -1]] = path[0], path[-1]  # strokes must still meet at junctions
    return np.asarray(stroke, np.complex128)
