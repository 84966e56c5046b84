"""The examples of an export, and the statistics that trainer configs are derived from."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise

import cv2
import numpy as np

from handwriting.image.ops import resize, resize_to_height
from handwriting.types import ImageArray

_JPEG_QUALITY = 95


def count_ctc_frames(text: str) -> int:
    """Return the frames that CTC needs for `text`: one per character, plus a blank between equal characters.

    With fewer frames, trainers silently set the loss to zero.
    """
    return len(text) + sum(first == second for first, second in pairwise(text))


@dataclass(frozen=True, slots=True)
class Example:
    """A labeled image of a line, a line segment or a word."""

    key: str
    text: str
    jpeg: bytes
    width: int
    height: int
    repeat_count: int = 1  # occurrences per epoch

    def load_image(self) -> ImageArray:
        """Decode the image to a (height, width, 3) BGR array."""
        return decode_jpeg(self.jpeg)

    def expand_repeats(self) -> Iterator[Example]:
        """Yield `repeat_count` copies with unique keys, for formats that cannot list a file twice."""
        for index in range(self.repeat_count):
            yield replace(self, key=f"{self.key}-{index}" if index else self.key, repeat_count=1)

    def scale_to_height(self, height: int) -> Example:
        """Resize the image to `height` pixels, keeping its aspect ratio."""
        return self if height == self.height else self._replace_image(resize_to_height(self.load_image(), height))

    def stretch_for_ctc(self, frame_width: float) -> Example:
        """Widen the image if a network with `frame_width` pixels per frame would have too few frames for the label."""
        width = (count_ctc_frames(self.text) + 1) * frame_width
        return self if width <= self.width else self._replace_image(resize(self.load_image(), width, self.height))

    def _replace_image(self, image: ImageArray) -> Example:
        return encode_example(self.key, self.text, image, self.repeat_count)


def decode_jpeg(jpeg: bytes) -> ImageArray:
    """Decode `jpeg` to a (height, width, 3) BGR array."""
    return np.asarray(cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR), np.uint8)


def encode_jpeg(image: ImageArray) -> bytes:
    """Encode a BGR `image` as JPEG."""
    return cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY])[1].tobytes()


def encode_example(key: str, text: str, image: ImageArray, repeat_count: int) -> Example:
    """Create an example from a BGR `image`."""
    return Example(key, text, encode_jpeg(image), image.shape[1], len(image), repeat_count)


@dataclass(slots=True)
class ExportStats:
    """The characters, label lengths and image sizes of the examples written so far."""

    label_characters: set[str] = field(default_factory=set)
    max_label_length: int = 0
    max_ctc_frames: int = 0
    aspect_ratio_counts: Counter[int] = field(default_factory=Counter)  # by width / height, rounded up
    example_counts: Counter[str] = field(default_factory=Counter)  # by split name, including repeats

    def track_examples(self, split_name: str, examples: Iterable[Example]) -> Iterator[Example]:
        """Yield `examples` unchanged, and add each to the statistics."""
        for example in examples:
            self.label_characters.update(example.text)
            self.max_label_length = max(self.max_label_length, len(example.text))
            self.max_ctc_frames = max(self.max_ctc_frames, count_ctc_frames(example.text))
            self.aspect_ratio_counts[math.ceil(example.width / example.height)] += 1
            self.example_counts[split_name] += example.repeat_count
            yield example

    @property
    def max_aspect_ratio(self) -> int:
        """The largest aspect ratio."""
        return max(self.aspect_ratio_counts)

    @property
    def p95_aspect_ratio(self) -> int:
        """The 95th percentile of the aspect ratios. A trainer with this input shape downscales wider images."""
        ratios, counts = zip(*self.aspect_ratio_counts.items(), strict=True)
        return int(np.quantile(ratios, 0.95, method="inverted_cdf", weights=counts))
