"""The command line of `pipeline.run` and `pipeline.preview`.

Imports here delay the start of the Beam subprocess, so they must stay light.
"""

import argparse
import logging
from collections.abc import Sequence

from handwriting.utils.cli import (
    DEVICES,
    Parser,
    add_skip_bad_rows_option,
    count_usable_cores,
    parse_non_negative_int,
    parse_positive_int,
)
from handwriting.utils.storage import resolve_path
from pipeline import GENERATORS

_MAX_DEFAULT_WORKERS = 8


def _build_parser(module: str, description: str | None) -> Parser:
    parser = Parser(module, description)
    parser.epilog = "Other options are passed to Apache Beam."
    add = parser.add_argument
    add("--recipe", required=True, help="vietnamese, english, french, german, chinese, or a YAML file")
    add("--out", type=resolve_path, metavar="DIR", help="output directory or s3://BUCKET/PATH (default: out/RECIPE)")
    add("--count", type=parse_positive_int, metavar="N", help="number of lines to generate")
    add("--seed", type=parse_non_negative_int, metavar="S", help="random seed")
    worker_count = min(_MAX_DEFAULT_WORKERS, count_usable_cores())
    add("--workers", type=parse_positive_int, default=worker_count, metavar="N", help="default: %(default)s")
    add("--generator", choices=GENERATORS, help="use only this generator")
    add("--checkpoint", metavar="PATH|HUB_ID", help="weights for --generator")
    add("--device", choices=DEVICES, default="auto")
    add("--text", type=resolve_path, nargs="+", action="extend", metavar="FILE", help="text lines to render")
    add("--fonts", type=resolve_path, nargs="+", action="extend", metavar="DIR", help="additional fonts for the pen")
    add("--styles", type=resolve_path, metavar="DATA", help="style references (default: --real, else pen lines)")
    add("--real", type=resolve_path, metavar="DATA", help="real training lines to adapt to; enables the evaluation")
    add("--real-test", type=resolve_path, metavar="DATA", help="real test lines; enables the evaluation")
    add("--unlabeled", type=resolve_path, metavar="IMAGES", help="real images for adaptation, styles and self-training")
    add_skip_bad_rows_option(parser)
    add("--no-evaluation", action="store_true", help="use real lines for adaptation and styles only")
    add("--set", nargs="+", action="extend", default=[], metavar="KEY=VALUE", help="override recipe keys")
    return parser


def _find_unknown_options(beam_arguments: list[str]) -> list[str]:
    # Importing Beam logs warnings about unused cloud libraries, and configures the root logger if it has no handler.
    logging.root.addHandler(handler := logging.NullHandler())
    try:
        from pipeline.runner import find_unknown_options  # imported late: Beam takes over a second to load

        return find_unknown_options(beam_arguments)
    finally:
        logging.root.removeHandler(handler)


def parse_arguments(arguments: Sequence[str], module: str, description: str | None = None) -> argparse.Namespace:
    """Parse the arguments of the command `module`. The result's `beam_arguments` holds Beam's options."""
    parser = _build_parser(module, description)
    options, beam_arguments = parser.parse_known_args(arguments)
    # Beam itself would ignore a misspelled option.
    if beam_arguments and (unknown_options := _find_unknown_options(beam_arguments)):
        parser.error(f"unknown option {unknown_options[0]}")
    if options.checkpoint and options.generator in (None, "pen"):
        parser.error("--checkpoint requires --generator emuru or --generator constant")
    options.beam_arguments = tuple(beam_arguments)
    return options
