"""Find the word boxes of a real line by forced alignment. This is the only exporter module that imports torch."""

from functools import cache
from itertools import pairwise

import cv2
import numpy as np
from rapidfuzz.distance import Levenshtein

from handwriting.image.normalization import extract_ink
from handwriting.image.ops import HEIGHT, INK_THRESHOLD, find_ink_span, resize
from handwriting.types import ImageArray, InkMask, WordBox
from handwriting.unicode import strip_marks
from models.checkpoint import get_bundled_checkpoint
from models.recognizer.alignment import MAX_ALIGNMENT_COST, align_lines
from models.recognizer.ctc import CtcRecognizer

_MIN_SIMILARITY = 0.5  # between the prediction and the label, ignoring accents
_MIN_PITCH_PIXELS = 15  # narrower writing is stretched, because alignment needs two frames per character
_MIN_GAP_PIXELS = 3
_MIN_CHARACTER_PIXELS = 3


@cache
def _load_recognizer() -> CtcRecognizer:
    return CtcRecognizer.load(get_bundled_checkpoint("reader"))


def _matches_label(image: ImageArray, text: str) -> bool:
    """Return whether the prediction for `image` is close enough to `text` for the alignment to be reliable."""
    [prediction] = _load_recognizer().predict_images([image])
    actual, expected = ("".join(strip_marks(string).lower().split()) for string in (prediction, text))
    return Levenshtein.normalized_similarity(actual, expected) >= _MIN_SIMILARITY


def _find_gap(ink_mask: InkMask, previous_center: float, next_center: float, *, after_punctuation: bool) -> int | None:
    """Return the center column of the widest gap between two characters, or None if they touch."""
    start = int(previous_center)
    is_blank = ink_mask[:, start : int(next_center) + 1].max(axis=0) < INK_THRESHOLD
    blank_runs = np.flatnonzero(np.diff(is_blank, prepend=False, append=False)).reshape(-1, 2)
    widths = blank_runs[:, 1] - blank_runs[:, 0]
    # A comma is often closer to the next word than to the previous one, so use the last of the wide gaps.
    gaps = blank_runs[widths >= max(_MIN_GAP_PIXELS, widths.max(initial=0) / (3 if after_punctuation else 1))]
    return start + int(gaps[-1].mean()) if len(gaps) else None


def find_word_boxes(image: ImageArray, text: str) -> list[WordBox]:
    """Return the word boxes in a BGR `image`, or [] if `text` cannot be aligned. Words that touch share a box."""
    gray = np.asarray(cv2.cvtColor(image, cv2.COLOR_BGR2GRAY), np.uint8)
    gray = resize(gray, max(gray.shape[1] * HEIGHT / len(gray), _MIN_PITCH_PIXELS * len(text)), HEIGHT)
    ink_mask = extract_ink(gray)
    [(centers, cost)] = align_lines(_load_recognizer(), [ink_mask], [text])
    if cost > MAX_ALIGNMENT_COST or not _matches_label(gray, text):
        return []
    gaps = [  # (index in text, column in ink_mask)
        (index, _find_gap(ink_mask, centers[index - 1], centers[index + 1], after_punctuation=not previous.isalnum()))
        for index, (previous, character) in enumerate(pairwise(text), 1)
        if character == " "
    ]
    cuts = [(-1, 0), *((index, column) for index, column in gaps if column is not None), (len(text), ink_mask.shape[1])]
    scale, boxes = np.tile([image.shape[1] / ink_mask.shape[1], len(image) / HEIGHT], 2), []
    for (previous_space, start), (next_space, end) in pairwise(cuts):
        word = text[previous_space + 1 : next_space]
        (top, bottom), (left, right) = (find_ink_span(ink_mask[:, start:end], axis) for axis in (0, 1))
        if not _MIN_CHARACTER_PIXELS * (len(word) - 1) < right - left <= HEIGHT * (len(word) + 1):
            return []  # the box is too narrow or too wide for the word
        box = np.array([start + left, top, start + right, bottom]) * scale
        boxes.append(WordBox(word, (int(box[0]), int(box[1]), int(np.ceil(box[2])), int(np.ceil(box[3])))))
    return boxes
