"""Train the same recognizer on real lines, on synthetic lines and on both, and compare them on real test lines."""

import argparse
import sys
from collections.abc import Sequence
from contextlib import suppress

from handwriting.datasets.loading import load_lines
from handwriting.datasets.manifest import read_manifest
from handwriting.datasets.splits import load_split
from handwriting.utils.cli import (
    DEVICES,
    Parser,
    add_skip_bad_rows_option,
    parse_local_path,
    parse_non_negative_int,
    parse_positive_int,
    run_command,
)
from handwriting.utils.config import parse_config
from handwriting.utils.storage import resolve_path
from ocr_eval.config import CRNN_PRESET_NAMES, LiftConfig, Schedule


def _parse_schedule(text: str) -> Schedule:
    with suppress(ValueError):
        start, end = map(float, text.split(":"))
        if 0 <= start <= 1 and 0 <= end <= 1:
            return start, end
    raise argparse.ArgumentTypeError(f"expected START:END with fractions from 0 to 1, such as 0.9:0.3, got '{text}'")


def _parse_arguments(arguments: Sequence[str]) -> argparse.Namespace:
    parser = Parser("ocr_eval.lift", __doc__)
    add_argument = parser.add_argument
    add_argument("--shards", type=resolve_path, nargs="+", required=True, metavar="DIR", help="runs to compare")
    add_argument("--real", type=resolve_path, metavar="DATA", help="real training lines")
    add_argument("--real-test", type=resolve_path, metavar="DATA", help="real test lines (default: a fifth of --real)")
    add_argument("--unlabeled", type=resolve_path, metavar="IMAGES", help="real images for self-training")
    add_skip_bad_rows_option(parser)
    add_argument("--out", type=parse_local_path, required=True, metavar="DIR", help="output directory")
    add_argument("--real-lines", type=parse_positive_int, nargs="+", metavar="N", help="also train on N real lines")
    add_argument("--by-generator", action="store_true", help="also train on equally many lines of each generator")
    add_argument("--schedules", type=_parse_schedule, nargs="+", metavar="START:END", help="synthetic fractions to try")
    add_argument(
        "--reader",
        help=f"recognizer: {', '.join(CRNN_PRESET_NAMES)}, or a TrOCR directory or Hugging Face id "
        "(default: %(default)s)",
    )
    add_argument("--steps", type=parse_positive_int, help="training steps per arm (default: %(default)s)")
    add_argument(
        "--fine-tuning-steps",
        type=parse_non_negative_int,
        metavar="N",
        help="steps per arm that starts from the bundled recognizer; 0 omits them (default: --steps / 4)",
    )
    add_argument("--batch-size", type=parse_positive_int, help="lines per step (default: %(default)s)")
    add_argument("--seed", type=parse_non_negative_int, help="seed of each arm's first run (default: %(default)s)")
    add_argument("--seeds", type=parse_positive_int, metavar="N", help="runs per arm (default: %(default)s)")
    add_argument("--workers", type=parse_positive_int, metavar="N", help="default: one per core, at most 8")
    add_argument("--device", choices=DEVICES, default="auto")
    parser.set_defaults(**LiftConfig().model_dump())
    options = parser.parse_args(arguments)
    if not (options.real or options.real_test):
        parser.error("--real or --real-test is required")
    return options


def lift(arguments: Sequence[str]) -> None:
    """Run the lift command with the command-line `arguments`."""
    options = _parse_arguments(arguments)
    config = parse_config(LiftConfig, {name: getattr(options, name) for name in LiftConfig.model_fields}, "options")
    seen_digests = {digest for directory in options.shards for digest in read_manifest(directory).real_images}
    split = load_split(options.real, options.real_test, skip_bad_rows=options.skip_bad_rows, seen_digests=seen_digests)
    unlabeled = load_lines(options.unlabeled, skip_bad_rows=options.skip_bad_rows) if options.unlabeled else []

    from ocr_eval.experiment import measure_lift  # imported lazily so that usage errors are reported without delay
    from ocr_eval.report import format_summary

    result = measure_lift(
        options.shards, split, config, options.out, options.device, unlabeled=unlabeled, max_workers=options.workers
    )
    print(format_summary(result, options.out))


if __name__ == "__main__":
    sys.exit(run_command(lift))
