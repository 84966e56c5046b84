"""Draws diacritics on the unmarked letters of aligned real lines, and changes their labels to match.

Without this, a model sees the marks of a language that has no real training lines on synthetic strokes only.
"""

import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import batched
from typing import NamedTuple

import cv2
import numpy as np

from handwriting.image.normalization import MIDDLE_ROW
from handwriting.image.ops import HEIGHT
from handwriting.pen.glyph_library import load_builtin_shapes
from handwriting.types import InkMask
from handwriting.unicode import (
    ACUTE,
    BAR,
    CEDILLA,
    CIRCUMFLEX,
    COMMA_ABOVE_RIGHT,
    DOT_ABOVE,
    DOT_BELOW,
    GRAVE,
    HOOK,
    HORN,
    MARKS_BELOW,
    OGONEK,
    get_written_marks,
    split_letter,
)
from handwriting.utils.rng import choose_random, choose_weighted_index, create_rng
from models.data.lines import CHUNK_LINE_COUNT, LineSet, load_or_render

type MarkedLetters = Mapping[str, tuple[list[str], np.ndarray]]
"""For each base letter, its marked forms and their cumulative weights."""
type _AlignedLine = tuple[int, InkMask, str, str, np.ndarray]  # copy index, ink mask, text, writer, character centers

_OVERSAMPLING = 4
_STROKE_THRESHOLD = 96  # the coverage above which a pixel belongs to a stroke

_MARKS_ATTACHED_BELOW = (CEDILLA, OGONEK)
_VOWELS = "aeiouy"
_MARKING_RATES = {"vowel": 0.7, "d": 0.4, "other": 0.04}
_ASCENDER_LETTERS = "bdfhklt"
_DESCENDER_LETTERS = "fgjpqyz"


class _LetterBox(NamedTuple):
    left: int
    right: int
    top: int
    bottom: int
    center: float


def count_marked_letters(texts: Iterable[str]) -> tuple[MarkedLetters, float]:
    """Return the marked letters of `texts`, weighted by frequency, and their fraction of all characters."""
    counts = Counter("".join(texts))
    forms: dict[str, list[str]] = defaultdict(list)
    for character in sorted(counts):
        if len(symbols := split_letter(character)) > 1:
            forms[symbols[0]].append(character)
    marked_letters = {
        base: (letters, np.cumsum([counts[letter] ** 0.8 for letter in letters])) for base, letters in forms.items()
    }
    marked_count = sum(counts[letter] for letters in forms.values() for letter in letters)
    return marked_letters, marked_count / max(1, counts.total())


class _MarkPainter:
    """Draws marks with the stroke width of one line. Their shapes, size and offsets are sampled from `writer_rng`."""

    def __init__(self, ink_mask: InkMask, writer_rng: np.random.Generator, rng: np.random.Generator) -> None:
        self.ink_mask, self._rng = ink_mask.copy(), rng
        self._is_stroke = is_stroke = ink_mask > _STROKE_THRESHOLD
        perimeter = np.count_nonzero(np.diff(is_stroke, axis=0)) + np.count_nonzero(np.diff(is_stroke, axis=1))
        self._stroke_width = float(np.clip(2.35 * is_stroke.sum() / perimeter, 1.3, 4.5))
        row_ink = is_stroke.sum(axis=1)
        self._body_top = int(np.argmax(row_ink > row_ink.max() / 2))  # of the lowercase letters
        self._darkness = float(np.percentile(ink_mask[is_stroke], 75))
        self._mark_size, self._mark_gap, self._mark_offset = writer_rng.uniform((12, 2.5, -1), (23, 6, 4.5)).tolist()
        self._stacks_tones = writer_rng.random() < 0.35
        simplified_shapes = load_builtin_shapes("hurried")
        self._shapes = {
            mark: choose_random(writer_rng, shapes + simplified_shapes.get(mark, []))
            for mark, shapes in load_builtin_shapes("marks").items()
        }
        self._canvas = np.zeros((HEIGHT * _OVERSAMPLING, ink_mask.shape[1] * _OVERSAMPLING), np.uint8)

    def composite_marks(self) -> InkMask:
        marks = cv2.resize(self._canvas, self.ink_mask.shape[::-1], interpolation=cv2.INTER_AREA)
        return np.asarray(np.maximum(self.ink_mask, cv2.GaussianBlur(marks, (3, 3), 0.45)), np.uint8)

    def _draw_mark(self, mark: str, x: float, y: float, scale: float = 1) -> float:
        """Draw `mark` with its origin at (x, y), and return its top row."""
        rng, shape = self._rng, self._shapes[mark]
        points = shape.points * self._mark_size * scale * rng.uniform(0.85, 1.2) * np.exp(1j * rng.normal(0, 0.13))
        pixels = np.stack([x + rng.normal(0, 0.7) + points.real, y - points.imag], axis=1)
        pixels[:, 1] += max(0, 2 - pixels[:, 1].min())
        strokes = np.split(np.rint(pixels * _OVERSAMPLING).astype(np.int32), np.cumsum(shape.stroke_lengths)[:-1])
        width = self._stroke_width * rng.uniform(0.8, 1.05) * (1.3 if mark in (DOT_BELOW, DOT_ABOVE) else 1)
        color = (self._darkness * rng.uniform(0.85, 1),)
        thickness = max(2, round(width * _OVERSAMPLING) - 1)
        cv2.polylines(self._canvas, strokes, isClosed=False, color=color, thickness=thickness)
        return float(pixels[:, 1].min())

    def _erase_dot(self, left: int, right: int) -> bool:
        """Erase the dot of an i in these columns. Return false unless exactly one is found."""
        start = max(0, left - 12)
        window = self.ink_mask[:, start : right + 16]
        _, labels, boxes, centroids = cv2.connectedComponentsWithStats((window > 24).astype(np.uint8))
        x, (_, top, width, height, _) = start + centroids[:, 0], boxes.T
        is_dot = (top + height < MIDDLE_ROW - 4) & (width < 10) & (height < 10) & (x > left - 2) & (x < right + 7)
        if is_dot.sum() != 1:
            return False
        window[cv2.dilate((labels == is_dot.argmax()).astype(np.uint8), np.ones((3, 3), np.uint8)) > 0] = 0
        self._is_stroke[:, start : right + 16] = window > _STROKE_THRESHOLD
        return True

    def _find_letter_box(self, base: str, left: int, right: int) -> _LetterBox | None:
        """Return the extent of the letter `base` in these columns, or None if it is missing or obstructed."""
        body = self._is_stroke[MIDDLE_ROW - 9 : MIDDLE_ROW + 11, left:right].sum(axis=0)
        if right - left < 6 or body.sum() < 10:
            return None
        center = left + float(body @ np.arange(len(body)) / body.sum())
        rows = np.flatnonzero(self._is_stroke[:, max(0, int(center) - 4) : int(center) + 5].any(axis=1))
        if not len(rows):
            return None
        min_top = MIDDLE_ROW - 16 if base.islower() and base not in _ASCENDER_LETTERS + "i" else 0
        max_bottom = HEIGHT - 7 if base in _DESCENDER_LETTERS else MIDDLE_ROW + 16
        top = min(rows[0], self._body_top)  # the middle of a u, v or y is lower than its arms
        return _LetterBox(left, right, top, rows[-1], center) if min_top <= rows[0] and rows[-1] <= max_bottom else None

    def _draw_bar(self, base: str, box: _LetterBox) -> bool:
        if base.isupper():
            row = (box.top + box.bottom) // 2
            columns = np.flatnonzero(self._is_stroke[row, max(0, box.left - 4) : box.right])
            if len(columns):
                self._draw_mark(BAR, max(0, box.left - 4) + columns[0] + 1, row, 0.7)
            return bool(len(columns))
        stem = self._is_stroke[MIDDLE_ROW - 20 : MIDDLE_ROW - 10, box.left + 2 : box.right + 3].sum(axis=0)
        if stem.max() >= 5:
            self._draw_mark(BAR, box.left + 3 + int(stem.argmax()), MIDDLE_ROW - self._rng.uniform(12, 16), 0.7)
        return bool(stem.max() >= 5)

    def add_marks(self, letter: str, left: int, right: int) -> bool:
        """Add the marks of `letter` to its base between the columns `left` and `right`. Return false on failure."""
        base = split_letter(letter)[0]
        marks = get_written_marks(base, split_letter(letter)[1:])
        marks_above = [mark for mark in marks if mark not in (*MARKS_BELOW, *_MARKS_ATTACHED_BELOW, HORN, BAR)]
        if COMMA_ABOVE_RIGHT in marks or not set(marks) <= self._shapes.keys():
            return False
        if not (box := self._find_letter_box(base, left, right)):
            return False
        if marks == BAR:
            return self._draw_bar(base, box)
        if base in "ij" and marks_above:
            if not self._erase_dot(left, right):
                return False
            box = self._find_letter_box(base, left, right) or box
        if marks_above and box.top < 6 + 7 * len(marks_above):
            return False
        x, y, previous_mark = box.center + self._mark_offset * (0.4 if base == "i" else 1), box.top - self._mark_gap, ""
        for mark in marks:
            if mark == HORN:
                # Further right, the horn would join the next letter and be hidden by it.
                shoulder = min(right, round(box.center + 0.35 * (right - left)) + 1)
                columns = np.flatnonzero(self._is_stroke[box.top : box.top + 7, left:shoulder].any(axis=0))
                self._draw_mark(HORN, left + columns[-1] - 1 if len(columns) else shoulder - 1, box.top + 0.5, 1.1)
                x, y = box.center - 2, y - 4.5
            elif mark in MARKS_BELOW:
                self._draw_mark(mark, box.center, min(box.bottom + self._mark_gap + 2, HEIGHT - 3))
            elif mark in _MARKS_ATTACHED_BELOW:
                self._draw_mark(mark, box.center + (3 if mark == OGONEK else 0), box.bottom)
            elif previous_mark == CIRCUMFLEX and mark in (ACUTE, GRAVE, HOOK) and not self._stacks_tones:
                self._draw_mark(mark, x + 0.45 * self._mark_size, y + 3, 0.85)
            else:
                y = self._draw_mark(mark, x, y, 0.85 if previous_mark else 1) - 2.5
            previous_mark = mark
        return True


def draw_diacritics(
    ink_mask: InkMask,
    text: str,
    centers: np.ndarray,
    letters: MarkedLetters,
    writer_rng: np.random.Generator,
    rng: np.random.Generator,
) -> tuple[InkMask, str]:
    """Return a normalized line with marks on some of its letters, and its new label.

    `centers` has the column of each character of `text`. Equal states of `writer_rng` give equal mark shapes.
    """
    if np.count_nonzero(ink_mask > _STROKE_THRESHOLD) < 100:
        return ink_mask, text
    painter, characters, padded = _MarkPainter(ink_mask, writer_rng, rng), list(text), f" {text} "
    for index, character in enumerate(text):
        lowercase = character.lower()
        rate = _MARKING_RATES["vowel" if lowercase in _VOWELS else "d" if lowercase == "d" else "other"]
        # Marks on adjacent letters would collide, except for a second horn, as in "ươ".
        previous_marks = split_letter(characters[index - 1])[1:] if index else ""
        if character not in letters or rng.random() > rate or previous_marks not in ("", HORN, BAR):
            continue
        if padded[index + 2] != " " and len(split_letter(padded[index + 2])) > 1:
            continue
        center = centers[index]
        left = (centers[index - 1] + center) / 2 if padded[index].isalnum() else center - 8
        right = (centers[index + 1] + center) / 2 if padded[index + 2].isalnum() else center + 9
        forms, cumulative_weights = letters[character]
        letter = forms[choose_weighted_index(rng, cumulative_weights)]
        if painter.add_marks(letter, max(0, int(left)), min(ink_mask.shape[1], int(right) + 1)):
            characters[index] = letter
    return painter.composite_marks(), "".join(characters)


def _mark_chunk(letters: MarkedLetters, seed: int, lines: Sequence[_AlignedLine]) -> LineSet:
    rows = []
    for copy_index, ink_mask, text, writer, centers in lines:
        writer_rng = create_rng(seed, "mark shapes", copy_index, zlib.crc32(writer.encode()))
        rng = create_rng(seed, "marks", copy_index, zlib.crc32(ink_mask.tobytes()))
        marked = draw_diacritics(np.ascontiguousarray(ink_mask), text, centers, letters, writer_rng, rng)
        rows.append((*marked, f"{writer}-{copy_index}"))
    return LineSet.from_lines(rows)


def load_marked_lines(
    lines: LineSet, centers: dict[int, np.ndarray], aligner_key: str, letters: MarkedLetters, copy_count: int, seed: int
) -> LineSet:
    """Return `copy_count` copies of the lines whose indices are in `centers`, each with different diacritics."""
    aligned_lines = [
        (copy_index, lines.get_ink_mask(index), lines.texts[index], lines.writers[index], line_centers)
        for copy_index in range(copy_count)
        for index, line_centers in centers.items()
    ]
    weights = {base: (forms, cumulative.tolist()) for base, (forms, cumulative) in letters.items()}
    inputs = [lines.key, aligner_key, list(centers), weights, copy_count, seed]
    chunks = list(batched(aligned_lines, CHUNK_LINE_COUNT, strict=False))
    return load_or_render("Drawing diacritics", inputs, partial(_mark_chunk, letters, seed), chunks)
