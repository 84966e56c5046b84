"""Data types that pass between pipeline stages, and the interface of a generator."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

InkMask = NDArray[np.uint8]
"""Ink coverage of shape (height, width): 0 is background, 255 is full coverage."""

ImageArray = NDArray[np.uint8]
"""An RGB (height, width, 3) or grayscale (height, width) image of dark text on a light background."""


@dataclass(frozen=True, slots=True)
class StyleReference:
    """A handwriting style to imitate, given as one deskewed line of any size."""

    name: str
    ink_mask: InkMask
    text: str  # empty if the line has no transcription


@dataclass(frozen=True, slots=True)
class LineRequest:
    """One line to generate. `style` is None for generators that sample their own styles."""

    text: str
    seed: int
    style: StyleReference | None = None


class WordSpan(NamedTuple):
    """The column range of a word. Words that were generated as one segment may share a span."""

    text: str
    left: float
    right: float


class WordBox(NamedTuple):
    """The bounding box of a word, in pixels."""

    text: str
    box: tuple[int, int, int, int]  # left, top, right, bottom; right and bottom are exclusive


@dataclass(frozen=True, slots=True)
class RenderedLine:
    """A generated line before augmentation."""

    text: str
    ink_mask: InkMask
    generator: str
    style: str
    words: tuple[WordSpan, ...] = ()


@dataclass(frozen=True, slots=True)
class Sample:
    """An augmented, encoded line as stored in a shard."""

    index: int
    text: str
    jpeg: bytes
    generator: str
    style: str
    width: int
    height: int
    words: tuple[WordBox, ...] = ()

    @property
    def key(self) -> str:
        """The WebDataset key."""
        return f"{self.index:09d}"


@dataclass(slots=True)
class GenerationStats:
    """Counts of attempted words, and of rejected words by reason. Each retry counts as an attempt."""

    attempted: int = 0
    rejected: Counter[str] = field(default_factory=Counter)
    failed_texts: list[str] = field(default_factory=list)  # segments that were rejected in every attempt

    def __add__(self, other: GenerationStats) -> GenerationStats:
        return GenerationStats(
            self.attempted + other.attempted, self.rejected + other.rejected, self.failed_texts + other.failed_texts
        )


class GenerationResult(NamedTuple):
    """`lines` has an entry for each request: None where no image that matches the text was generated."""

    lines: list[RenderedLine | None]
    stats: GenerationStats


class Generator(ABC):
    """Renders texts as handwriting, without background or augmentation."""

    name: str
    needs_style: bool
    batch_size = 64  # the preferred number of requests per call of `generate`

    @abstractmethod
    def generate(self, requests: Sequence[LineRequest]) -> GenerationResult:
        """Generate a line for each of `requests`."""

    @abstractmethod
    def supports_character(self, character: str) -> bool:
        """Return whether `character` is in this generator's alphabet."""

    def supports_text(self, text: str) -> bool:
        """Return whether every character of `text` is supported."""
        return all(map(self.supports_character, set(text)))
