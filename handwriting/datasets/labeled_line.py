"""The rows of a dataset: labeled line images that are decoded on demand, and invalid rows."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import NamedTuple

import numpy as np
from PIL import Image

from handwriting.image.io import invert_if_negative, open_image
from handwriting.types import ImageArray
from handwriting.utils.cache import create_temporary_directory, translate_cache_errors
from handwriting.utils.storage import FileRange

THUMBNAIL_SHAPE = (8, 48)

_MAX_INLINED_BYTES = 30_000_000


def compute_pixel_digest(image: ImageArray) -> str:
    """Return a hash of the shape and pixels. Manifests store it, and it determines the train/test split."""
    return hashlib.sha256(repr(image.shape).encode() + image.tobytes()).hexdigest()[:16]


class ImageSignature(NamedTuple):
    """The features that identify exact and near-duplicate images."""

    digest: str
    aspect_ratio: float
    thumbnail: bytes  # grayscale pixels of THUMBNAIL_SHAPE


def _compute_signature(image: ImageArray) -> ImageSignature:
    thumbnail = Image.fromarray(image).resize(THUMBNAIL_SHAPE[::-1], Image.Resampling.BILINEAR)
    return ImageSignature(compute_pixel_digest(image), image.shape[1] / len(image), thumbnail.tobytes())


@dataclass(slots=True, unsafe_hash=True)
class LabeledLine:
    """An encoded image of one line of handwriting, with its label."""

    source: str  # the file and row, for messages
    name: str
    text: str  # empty for an unlabeled image, which can only be a style reference
    writer: str  # empty if unknown
    encoded: bytes | FileRange
    _: KW_ONLY
    split_name: str = ""  # empty unless the dataset assigns one
    origin: str = ""  # the label file and its columns; equal for all rows of that file
    _signature: ImageSignature | None = field(default=None, init=False, compare=False)  # slots rule out cached_property

    def _decode(self) -> Image.Image:
        content = self.encoded.read() if isinstance(self.encoded, FileRange) else self.encoded
        return invert_if_negative(open_image(content, self.source))

    def load_color_image(self) -> Image.Image:
        """Return the image in RGB, dark on light."""
        return self._decode().convert("RGB")

    def load_image(self) -> ImageArray:
        """Return the (height, width) grayscale image, dark on light."""
        return np.asarray(self._decode().convert("L"))

    def load_image_and_cache_signature(self) -> ImageArray:
        """Return `load_image()`, and cache `signature` so that it needs no second decoding."""
        self._signature = _compute_signature(image := self.load_image())
        return image

    @property
    def signature(self) -> ImageSignature:
        """The image's signature, computed on first access."""
        self._signature = self._signature or _compute_signature(self.load_image())
        return self._signature

    @property
    def digest(self) -> str:
        """The pixel digest, which is equal for a renamed or losslessly converted copy."""
        return self.signature.digest


@dataclass(frozen=True, slots=True)
class InvalidRow:
    """A dataset row that cannot be used."""

    message: str  # names the row or file, the cause and the fix
    _: KW_ONLY
    is_fatal: bool = True  # without --skip-bad-rows; false for blank images and rows that the dataset itself excludes
    split_name: str = ""


Row = LabeledLine | InvalidRow


@dataclass(frozen=True, slots=True)
class _CachedRange(FileRange):
    """A range in the local cache, which workers on other machines cannot read."""


def spill_to_disk(rows: Iterable[Row]) -> Iterator[Row]:
    """Move in-memory images, such as lines cropped from pages, to a temporary file in the cache."""
    path = None
    for row in rows:
        if isinstance(row, LabeledLine) and isinstance(row.encoded, bytes):
            path = path or create_temporary_directory() / "images"
            with translate_cache_errors(path), path.open("ab") as stream:
                row.encoded = _CachedRange(path, stream.tell(), stream.write(row.encoded))
        yield row


def inline_cached_images(lines: Sequence[LabeledLine]) -> Sequence[LabeledLine]:
    """Load spilled images back into memory for remote workers. Above 30 MB, keep a deterministic subset of them."""
    sizes = {line.digest: line.encoded.size for line in lines if isinstance(line.encoded, _CachedRange)}
    dropped_digests, total_bytes = set(), 0
    for digest in sorted(sizes):
        if total_bytes > _MAX_INLINED_BYTES:
            dropped_digests.add(digest)
        total_bytes += sizes[digest]
    return [
        replace(line, encoded=line.encoded.read()) if isinstance(line.encoded, _CachedRange) else line
        for line in lines
        if line.digest not in dropped_digests
    ]
