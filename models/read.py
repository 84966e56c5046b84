"""Transcribes images of single lines, and prints each file's name, a tab and its text."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched
from pathlib import Path

import numpy as np

from handwriting.image.io import IMAGE_SUFFIXES, ImageSource, invert_if_negative, is_image_name, load_image
from handwriting.utils.cli import DEVICES, Parser, run_command
from handwriting.utils.errors import UserError
from handwriting.utils.storage import list_files
from models.checkpoint import get_bundled_checkpoint
from models.registry import load_recognizer

_BATCH_SIZE = 256


class LineRecognizer:
    """Transcribes images of single lines. Invalid input raises `UserError`.

    Args:
        checkpoint: A directory from `models.train`, `reader/` of an evaluation, or "bundled".
        device: "auto", "cpu" or "cuda".
    """

    def __init__(self, checkpoint: str | Path = "bundled", device: str = "auto") -> None:
        directory = Path(checkpoint)
        if directory == Path("bundled") and not directory.exists():
            directory = get_bundled_checkpoint("recognizer")
        self._recognizer = load_recognizer(directory, device)

    def predict(self, image: ImageSource) -> str:
        """Return the text of `image`: a path, a PIL image, or a grayscale, RGB or RGBA array."""
        return next(self.predict_many([image]))

    def predict_many(self, images: Iterable[ImageSource]) -> Iterator[str]:
        """Yield the text of each of `images`. They are processed in batches, which is faster than `predict`."""
        for batch in batched(images, _BATCH_SIZE, strict=False):
            arrays = [np.asarray(invert_if_negative(load_image(image, "image")).convert("L")) for image in batch]
            yield from self._recognizer.predict_images(arrays)


def _list_images(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if images := [Path(str(file)) for file in list_files(path) if is_image_name(file.name)]:
        return images
    raise UserError(f"{path}: contains no image ({' '.join(IMAGE_SUFFIXES)}); pass a directory that does")


def read(arguments: Sequence[str]) -> None:
    """Run the command."""
    parser = Parser("models.read", __doc__)
    parser.add_argument("images", type=Path, nargs="+", metavar="IMAGE", help="files, or directories of them")
    parser.add_argument(
        "--checkpoint",
        type=Path,
        default="bundled",
        metavar="DIR",
        help="such as reader/ of an evaluation, or 'bundled' (default)",
    )
    parser.add_argument("--device", choices=DEVICES, default="auto")
    options = parser.parse_args(arguments)
    paths = [image for path in options.images for image in _list_images(path)]
    recognizer = LineRecognizer(options.checkpoint, options.device)
    for path, text in zip(paths, recognizer.predict_many(paths), strict=True):
        print(path, text, sep="\t", flush=True)


if __name__ == "__main__":
    sys.exit(run_command(read))
