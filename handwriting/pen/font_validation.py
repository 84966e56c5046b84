"""Detect fonts that map Latin letters to pictograms, Greek letters, or letters with guide lines."""

from collections import Counter
from collections.abc import Mapping, Sequence
from string import ascii_lowercase, ascii_uppercase
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

# The glyphs that the Symbol font and its clones have for a to z.
SYMBOL_LETTERS = dict(zip(ascii_lowercase, "αβχδεφγηιϕκλμνοπθρστυϖωξψζ", strict=True))

_GRID_SIZE = 24
_MIN_LETTER_COUNT = 10  # a font with fewer is meant for another script, and is not checked
_ALPHABETS = (ascii_lowercase, ascii_uppercase)
_MAX_RANK = 3  # a glyph matches if its letter is among this many most similar templates
_MIN_MATCH_FRACTION = 0.27  # random glyphs score 0.12; ornate script fonts at least 0.33


class RenderedLetter(NamedTuple):
    """The bitmap and metrics of one glyph."""

    mask: NDArray[np.bool_]
    top: int  # the first row's offset from the baseline, in pixels
    advance: float


type Letters = Mapping[str, RenderedLetter]  # by ASCII letter


def _compute_features(mask: NDArray[np.bool_]) -> np.ndarray:
    """Return a unit vector of the edge directions in a 4x4 grid, which depends little on stroke width."""
    left, top, width, height = cv2.boundingRect(mask.astype(np.uint8))
    glyph = mask[top : top + height, left : left + width].astype(np.float32)
    size = (max(2, min(_GRID_SIZE, round(_GRID_SIZE * 2 * width / height))), _GRID_SIZE)
    margin = _GRID_SIZE - size[0]
    grid = np.pad(
        cv2.resize(glyph, size, interpolation=cv2.INTER_AREA), ((4, 4), (4 + margin // 2, 4 + margin - margin // 2))
    )
    dy, dx = np.gradient(cv2.GaussianBlur(grid, (0, 0), 1))
    directions = np.arange(6) * np.pi / 6
    energy = np.hypot(dx, dy)[..., None] * np.cos(np.arctan2(dy, dx)[..., None] - directions) ** 8
    features = np.sqrt(cv2.GaussianBlur(energy, (0, 0), 2.5)[4::6, 4::6]).ravel()
    features -= features.mean()
    return np.asarray(features / max(np.linalg.norm(features), 1e-6))


def _stack_features(letters: Letters, alphabet: str) -> np.ndarray:
    return np.array([_compute_features(letters[letter].mask) for letter in alphabet])


def _has_guide_lines(letters: Letters) -> bool:
    """Return whether one pixel row spans the full advance width in nearly every letter."""
    full_rows = Counter(
        letter.top + row
        for letter in letters.values()
        for row in np.flatnonzero(letter.mask.sum(axis=1) >= 0.95 * letter.advance).tolist()
    )
    return max(full_rows.values(), default=0) >= 0.9 * len(letters)


class FontValidator:
    """Compares a font's letters with those of `latin_fonts`, and with the `latin` and `greek` ones of one typeface."""

    def __init__(self, latin_fonts: Sequence[Letters], latin: Letters, greek: Letters) -> None:
        self._templates = np.array([_stack_features(font, alphabet) for font in latin_fonts for alphabet in _ALPHABETS])
        self._greek_minus_latin = _stack_features(greek, ascii_lowercase) - _stack_features(latin, ascii_lowercase)

    def _is_match(self, letter: str, features: np.ndarray) -> bool:
        similarities = (self._templates @ features).max(axis=0)
        return bool((similarities > similarities[ascii_lowercase.index(letter.lower())]).sum() < _MAX_RANK)

    def describe_defect(self, letters: Letters) -> str:
        """Return why the font cannot be used, or "" if it can."""
        if len(letters) < _MIN_LETTER_COUNT:
            return ""
        features = {letter: _compute_features(rendered.mask) for letter, rendered in letters.items()}
        matches = {letter: self._is_match(letter, vector) for letter, vector in features.items()}
        # Mathematical fonts have letters in one case and symbols in the other.
        matches_by_case = [[matches[letter] for letter in alphabet if letter in matches] for alphabet in _ALPHABETS]
        has_symbol_case = any(len(case_matches) > 20 and sum(case_matches) <= 2 for case_matches in matches_by_case)
        if has_symbol_case or sum(matches.values()) < _MIN_MATCH_FRACTION * len(matches):
            return "its glyphs do not look like their letters"
        is_greek = [
            self._greek_minus_latin[index] @ features[letter] > 0
            for index, letter in enumerate(ascii_lowercase)
            if letter in features
        ]
        if len(is_greek) >= _MIN_LETTER_COUNT and np.mean(is_greek) > 0.8 and np.mean(matches_by_case[0]) < 0.6:
            return "it maps Latin letters to Greek glyphs"
        return "its glyphs contain guide lines" if _has_guide_lines(letters) else ""
