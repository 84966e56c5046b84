"""The `inkmill` console script. Each subcommand runs the `python -m` module of the same name."""

import argparse
import gc
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version

from handwriting.utils.cli import Parser, run_command
from pipeline import GC_THRESHOLD

# The package of each subcommand, and its description.
_COMMANDS = {
    "run": ("pipeline", "generate labeled handwriting as WebDataset shards"),
    "preview": ("pipeline", "check a run's inputs, show samples, and estimate its time and size"),
    "init": ("pipeline", "write a commented recipe to edit"),
    "verify": ("pipeline", "check that a run's files are complete and match their checksums"),
    "export": ("pipeline", "convert a run to the format of an OCR trainer"),
    "write": ("models", "write a text in the style of one image"),
    "read": ("models", "transcribe line images"),
    "train": ("models", "train or fine-tune a generator or a recognizer"),
    "lift": ("ocr_eval", "measure how much a run's lines reduce OCR error on your real lines"),
    "score": ("ocr_eval", "compute CER, WER and confusions for the predictions of any OCR engine"),
    "quality": ("ocr_eval", "compute FID, HWD and other image-quality scores of a run"),
}


def _dispatch_command(arguments: Sequence[str]) -> None:
    parser = Parser("inkmill", "Labeled synthetic handwriting for OCR training. Try: inkmill run --recipe vietnamese")
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = "commands:\n" + "\n".join(f"  {name:<9}{text}" for name, (_, text) in _COMMANDS.items())
    parser.add_argument("command", choices=_COMMANDS, metavar="COMMAND", help="add --help for its options")
    parser.add_argument("--version", action="version", version=version("inkmill"))
    name = parser.parse_args(arguments[:1]).command
    getattr(import_module(f"{_COMMANDS[name][0]}.{name}"), name)(arguments[1:])


def main() -> int:
    """Run the subcommand in `sys.argv`, and return the exit code."""
    gc.set_threshold(GC_THRESHOLD)
    return run_command(_dispatch_command)
