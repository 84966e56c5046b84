"""The training examples of the generators that have no writer encoder: the papers' models and the word models."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from handwriting.style.parameters import StyleParameters
from handwriting.types import InkMask

REAL_FRACTION = 0.5  # of the examples; the synthetic ones cover the letters that the real ones lack


@dataclass(frozen=True, slots=True)
class WordImage:
    """A word or phrase at the canonical height. For the paper's Emuru, `ink_mask` is an inverted RGB image."""

    text: str
    ink_mask: InkMask
    letter_spans: np.ndarray | None  # (characters, 2) in pixels, if known
    forms: Sequence[list[int]] = ()  # for each character, the glyph variant indices of its base and marks, if known


@dataclass(frozen=True, slots=True)
class TrainingExample:
    """Word images by one writer, with the style inputs for that writer."""

    word_images: list[WordImage]
    reference: InkMask | None = None
    style_parameters: StyleParameters | None = None
    writer: int = 0


def get_max_word_width(example: TrainingExample) -> int:
    """Return the width in pixels of the widest word image."""
    return max(int(word_image.ink_mask.shape[1]) for word_image in example.word_images)
