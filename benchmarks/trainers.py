"""Export a run with real lines, run the command of the export's README in the real trainer, and audit the result."""

import argparse
import io
import json
import math
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.probe import sitecustomize as probe
from handwriting.datasets.manifest import read_manifest
from handwriting.datasets.splits import load_split
from handwriting.utils.cli import Parser, run_command
from handwriting.utils.errors import UserError
from pipeline.export import export
from pipeline.exporters.examples import Example
from pipeline.exporters.loading import load_training_examples, load_validation_examples
from pipeline.exporters.trainer_configs import read_trainer_config
from pipeline.exporters.writers import WRITERS

_FORMATS_RUN_IN_CHECKOUT = ("paddleocr", "lmdb", "doctr")
_MAX_LOSS = 1e20  # Paddle reports an impossible CTC target as 0 or as about 1e30
_LOG_TAIL_CHARACTERS = 3000


def _parse_arguments(arguments: Sequence[str]) -> argparse.Namespace:
    parser = Parser("benchmarks.trainers", __doc__)
    add_argument = parser.add_argument
    add_argument("format", choices=WRITERS)
    add_argument("--run", type=Path, required=True, metavar="DIR", help="the output directory of pipeline.run")
    add_argument("--real", type=Path, required=True, metavar="DATA")
    add_argument("--environment", type=Path, required=True, metavar="DIR", help="the trainer's virtual environment")
    add_argument("--checkout", type=Path, metavar="DIR", help="the trainer's repository")
    add_argument("--config", type=Path, metavar="FILE", help="an unmodified PP-OCRv4 or v5 config")
    options = parser.parse_args(arguments)
    if not options.checkout and options.format in ("vietocr", *_FORMATS_RUN_IN_CHECKOUT):
        parser.error(f"{options.format} requires --checkout")
    if (options.format == "paddleocr") != bool(options.config):
        parser.error("paddleocr requires --config, and no other format accepts it")
    return options


def _run_readme_command(options: argparse.Namespace, export_directory: Path, report_path: Path) -> dict[str, Any]:
    """Run the README's first code block with the probe loaded, and return the probe's report."""
    readme = (export_directory / "README.md").read_text(encoding="utf-8")
    language, code = re.findall(r"```(\w+)\n(.*?)```", readme, re.DOTALL)[0]
    environment = os.environ | {
        "PATH": os.pathsep.join([str(options.environment.absolute() / "bin"), os.environ["PATH"]]),
        "PYTHONPATH": str(Path(probe.__file__).parent),
        "INKMILL_PROBE_FORMAT": options.format,
        "INKMILL_PROBE_REPORT": str(report_path),
        "INKMILL_PROBE_CHECKOUT": str(Path(options.checkout or "").absolute()),
        "INKMILL_PROBE_CONFIG": str(Path(options.config or "").absolute()),
    }
    result = subprocess.run(
        ["python", "-c", code] if language == "python" else ["sh", "-ec", code],
        cwd=options.checkout if options.format in _FORMATS_RUN_IN_CHECKOUT else export_directory,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    if result.returncode or not report_path.exists():
        print(result.stdout.decode(errors="replace")[-_LOG_TAIL_CHARACTERS:], file=sys.stderr)
        raise UserError(f"The README command for {options.format} did not train (exit status {result.returncode}).")
    return dict(json.loads(report_path.read_bytes()))


def _count_wrong_images(actual: Sequence[tuple[str, list[int]]], expected: Sequence[Example]) -> int:
    """Count the (label, thumbnail) pairs in `actual` whose most similar `expected` image has a different label."""
    thumbnails = np.array([probe.create_thumbnail(Image.open(io.BytesIO(example.jpeg))) for example in expected])
    return sum(expected[np.abs(thumbnails - pixels).sum(axis=1).argmin()].text != label for label, pixels in actual)


def _check_report(
    report: dict[str, Any], expected_labels: Counter[str], validation: Sequence[Example]
) -> Iterator[tuple[bool, str]]:
    """Yield whether each check passed, and a description of its result."""
    actual_labels = Counter(label for label, _ in report["train"])
    matched_count = (actual_labels & expected_labels).total()
    yield (
        actual_labels == expected_labels,
        f"{matched_count:,} of {expected_labels.total():,} training examples are loaded with the correct label",
    )
    loss_count = sum(0 < loss < _MAX_LOSS for _, loss in report["train"])
    yield (
        loss_count == actual_labels.total(),
        f"{loss_count:,} of {actual_labels.total():,} examples have a finite, non-zero loss",
    )
    labels_match = sorted(label for label, _ in report["val"]) == sorted(example.text for example in validation)
    correct_count = len(report["val"]) - _count_wrong_images(report["val"], validation)
    yield (
        labels_match and correct_count == len(validation),
        f"{correct_count:,} of {len(validation):,} validation examples have the correct image",
    )
    if report["pretrained_characters"] is None:
        yield True, "the command loads no pretrained weights"
    elif report["not_loaded"]:
        missing_count = len(set("".join(expected_labels)) - set(report["pretrained_characters"]))
        names = ", ".join(report["not_loaded"])
        yield bool(missing_count), f"the pretrained model lacks {missing_count} label characters; not loaded: {names}"
    else:
        yield True, "all pretrained tensors load"
    losses = report["step_losses"]
    yield (
        len(losses) == probe.STEP_COUNT and all(0 < loss < math.inf for loss in losses),
        f"{len(losses)} steps; loss {losses[0]:.2f} to {losses[-1]:.2f}" if losses else "no steps",
    )


def main(arguments: Sequence[str]) -> None:
    """Print the result of each check, and raise UserError if one failed."""
    options = _parse_arguments(arguments)
    with tempfile.TemporaryDirectory() as directory:
        export_directory = Path(directory, "dữ liệu (1) [a]")  # tests shell quoting, glob escaping and Unicode
        command = [options.run, "--format", options.format, "--real", options.real, "--out", export_directory]
        export(list(map(str, [*command, "--config", options.config] if options.config else command)))
        report = _run_readme_command(options, export_directory, Path(directory, "report.json"))
    split, expected_labels = load_split(options.real, None), Counter[str]()
    config = read_trainer_config(options.config, options.format) if options.config else {}
    training_limits, validation_limits = WRITERS[options.format].get_label_limits(config, single_word=False)
    for example in load_training_examples(options.run, read_manifest(options.run), split.train, training_limits):
        expected_labels[example.text] += example.repeat_count
    validation_examples = list(load_validation_examples(split.test, validation_limits, first_index=0))
    checks = list(_check_report(report, expected_labels, validation_examples))
    for has_passed, description in checks:
        print(f"{'ok' if has_passed else 'FAILED'}: {description}")
    if not all(has_passed for has_passed, _ in checks):
        raise UserError(f"A check failed for {options.format}.")


if __name__ == "__main__":
    sys.exit(run_command(main))
