"""Write text in the style of one handwritten line, on a white background or on a page image."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from handwriting.image.io import open_image
from handwriting.utils.cli import (
    DEVICES,
    Parser,
    parse_local_path,
    parse_non_negative_int,
    parse_positive_int,
    run_command,
)
from handwriting.utils.errors import UserError
from handwriting.utils.storage import create_writable_directory, open_atomic_file
from models.scribe import GENERATOR_NAMES, Scribe

_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff")


def _parse_arguments(arguments: Sequence[str]) -> argparse.Namespace:
    parser = Parser("models.write", __doc__)
    add = parser.add_argument
    add("--generator", choices=GENERATOR_NAMES, default="emuru")
    add("--checkpoint", metavar="PATH|HUB_ID", help="default: the bundled weights")
    add(
        "--steps", type=parse_positive_int, metavar="N", help="CONSTANT's sampling steps (default: from its checkpoint)"
    )
    add("--reader", type=Path, metavar="PATH", help="the recognizer that verifies the output (default: bundled)")
    add("--style", type=Path, metavar="IMAGE", help="one line of handwriting; optional for the pen")
    add("--style-text", default="", metavar="T", help="its transcription; only the paper's Emuru needs it")
    add("--text", required=True, metavar="T")
    add("--out", type=parse_local_path, required=True, metavar="FILE.png")
    add("--overwrite", action="store_true", help="replace --out if it exists")
    add("--line-length", type=parse_positive_int, default=80, metavar="N", help="wrap after N characters (default: 80)")
    add("--page", type=Path, metavar="IMAGE", help="write on a copy of this image")
    edges = ("LEFT", "TOP", "RIGHT", "BOTTOM")
    add("--box", type=parse_non_negative_int, nargs=4, metavar=edges, help="where to write on --page, in pixels")
    add("--erase", action="store_true", help="remove the existing writing in --box first")
    add("--seed", type=parse_non_negative_int, help="default: each run differs")
    add("--device", choices=DEVICES, default="auto")
    options = parser.parse_args(arguments)
    if not options.style and options.generator != "pen":
        parser.error(f"--generator {options.generator} requires --style")
    return options


def write(arguments: Sequence[str]) -> None:
    """Run the command with `arguments`."""
    options = _parse_arguments(arguments)
    output_path: Path = options.out
    if output_path.suffix.lower() not in _IMAGE_SUFFIXES:
        raise UserError(f"{output_path}: not an image file name; expected one of {' '.join(_IMAGE_SUFFIXES)}")
    for path in filter(None, (options.style, options.page)):
        open_image(path, str(path))
        if output_path.exists() and output_path.samefile(path):
            raise UserError(f"{output_path}: is also an input, and would be overwritten; choose another --out")
    if output_path.exists() and not options.overwrite:
        raise UserError(f"{output_path}: already exists; choose another --out, or add --overwrite")
    create_writable_directory(output_path.parent)

    image = Scribe(options.generator, options.checkpoint, options.reader, options.device, options.steps).write(
        options.text,
        options.style,
        options.style_text,
        seed=options.seed,
        line_length=options.line_length,
        page=options.page,
        box=options.box and tuple(options.box),
        erase=options.erase,
    )
    with open_atomic_file(output_path) as stream:
        image.save(stream, Image.registered_extensions()[output_path.suffix.lower()], quality=95)
    print(f"The image is in {output_path}")


if __name__ == "__main__":
    sys.exit(run_command(write))
