"""Score the visual similarity and legibility of each generator's lines against real handwriting."""

import argparse
import json
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from handwriting.datasets.labeled_line import LabeledLine
from handwriting.datasets.loading import load_labeled_lines
from handwriting.datasets.splits import shuffle_lines
from handwriting.datasets.synthetic import open_shards
from handwriting.style.sampler import get_style_name
from handwriting.utils.cli import (
    DEVICES,
    Parser,
    add_skip_bad_rows_option,
    parse_local_path,
    parse_positive_int,
    run_command,
)
from handwriting.utils.storage import StoragePath, create_writable_directory, resolve_path, write_atomically
from ocr_eval.results import format_markdown_table

if TYPE_CHECKING:
    from ocr_eval.image_quality.metrics import Score, Scorer

# The default of --lines for each choice of --scores. TrOCR takes about a second per line on a CPU.
_DEFAULT_LINE_COUNTS = {"fid": 300, "hwd": 300, "cer": 100, "writer": 300}
_REAL_LINE_MULTIPLIER = 10  # per-writer scores need enough real lines of every writer


def _parse_arguments(arguments: Sequence[str]) -> argparse.Namespace:
    parser = Parser("ocr_eval.quality", __doc__)
    add_argument = parser.add_argument
    add_argument("--shards", type=resolve_path, required=True, metavar="DIR", help="output directory of a run")
    add_argument(
        "--real",
        type=resolve_path,
        required=True,
        metavar="DATA",
        help="real lines; per-writer scores require the run's --styles here",
    )
    add_skip_bad_rows_option(parser)
    add_argument("--scores", choices=_DEFAULT_LINE_COUNTS, nargs="+", default=_DEFAULT_LINE_COUNTS, help="default: all")
    add_argument(
        "--lines",
        type=parse_positive_int,
        metavar="N",
        help="real lines, and lines per generator (default: {fid}; {cer} for cer)".format_map(_DEFAULT_LINE_COUNTS),
    )
    add_argument("--inception", type=Path, metavar="FILE", help="pytorch-fid's weights, required for FID, KID and BFID")
    add_argument("--vgg", type=Path, metavar="FILE", help="the HWD authors' weights, required for HWD")
    add_argument("--reader", metavar="DIR|HUB_ID", help="recognizer checkpoint or TrOCR model (default: TrOCR base)")
    add_argument("--out", type=parse_local_path, metavar="DIR", help="directory to write quality.json to")
    add_argument("--device", choices=DEVICES, default="auto")
    options = parser.parse_args(arguments)
    for path in filter(None, (options.inception, options.vgg)):
        if not path.is_file():
            parser.error(f"{path}: no such file")
    return options


def _build_scorer(group: str, real: Sequence[LabeledLine], line_count: int, options: argparse.Namespace) -> Scorer:
    from models.device import choose_device  # imported lazily so that usage errors are reported without delay
    from ocr_eval.image_quality import backbones, metrics

    device = choose_device(options.device)
    if group == "fid":
        return metrics.FidScorer(backbones.load_inception(options.inception, device), real[:line_count])
    if group == "hwd":
        return metrics.HwdScorer(backbones.load_vgg(options.vgg, device), real[: _REAL_LINE_MULTIPLIER * line_count])
    if group == "writer":
        return metrics.WriterAccuracyScorer(real[: _REAL_LINE_MULTIPLIER * line_count])
    name = options.reader or metrics.PUBLISHED_RECOGNIZER
    return metrics.CerScorer(name, metrics.load_predictor(name, device), real[:line_count])


def _load_generated_lines(
    directory: StoragePath, real: Sequence[LabeledLine], line_count: int
) -> dict[str, list[LabeledLine]]:
    """Return the first lines of each generator. A line gets the writer of its style reference, if that is in `real`."""
    writer_by_style = {get_style_name(line): line.writer for line in real}
    synthetic, counts_by_generator = open_shards(directory, "")
    return {
        generator: [
            replace(line, writer=writer_by_style.get(line.writer, ""))
            for line in islice(replace(synthetic, generator=generator), line_count)
        ]
        for generator in counts_by_generator
    }


def _format_scores(scores_by_generator: Mapping[str, Sequence[Score]]) -> str:
    cells_by_row: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for generator, scores in scores_by_generator.items():
        for score in scores:
            cells_by_row[score.name, score.backbone][generator] = f"{score.value:.3f} ({score.lines})"
    rows = [[*row, *(cells.get(name, "-") for name in scores_by_generator)] for row, cells in cells_by_row.items()]
    return format_markdown_table([["Score (lines)", "Backbone", *scores_by_generator], *rows])


def quality(arguments: Sequence[str]) -> None:
    """Run the quality command with the command-line `arguments`."""
    options = _parse_arguments(arguments)
    line_counts = {group: options.lines or _DEFAULT_LINE_COUNTS[group] for group in options.scores}
    real = shuffle_lines(load_labeled_lines(options.real, skip_bad_rows=options.skip_bad_rows))
    lines_by_generator = _load_generated_lines(options.shards, real, max(line_counts.values()))
    if options.out:
        create_writable_directory(options.out)
    scores_by_generator: dict[str, list[Score]] = {generator: [] for generator in lines_by_generator}
    for group, line_count in line_counts.items():
        print(f"Scoring {group}...", file=sys.stderr)
        scorer = _build_scorer(group, real, line_count, options)
        for generator, lines in lines_by_generator.items():
            scores_by_generator[generator] += scorer.compute_scores(lines[:line_count])

    print(_format_scores(scores_by_generator))
    print("\nOnly the scores named FID, KID, BFID, HWD and delta-CER are comparable with published results.")
    print("Per-writer scores require generated lines whose style references have writer ids in --real.")
    if options.out:
        content = {name: [score.model_dump() for score in scores] for name, scores in scores_by_generator.items()}
        write_atomically(options.out / "quality.json", json.dumps(content, indent=1))


if __name__ == "__main__":
    sys.exit(run_command(quality))
