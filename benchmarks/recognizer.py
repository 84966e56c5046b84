"""Measure the CER of the bundled `recognizer` checkpoint on public datasets. The baseline is the bundled `reader`."""

import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.common import CINNAMON, IAM, VNONDB
from handwriting.datasets.loading import load_labeled_lines
from handwriting.utils.cli import Parser, run_command
from models.checkpoint import get_bundled_checkpoint
from models.recognizer.ctc import CtcRecognizer
from ocr_eval.metrics import compute_cer
from ocr_eval.results import format_markdown_table


def main(arguments: Sequence[str]) -> None:
    """Print a table with the CER of both models on each dataset."""
    parser = Parser("benchmarks.recognizer", __doc__)
    parser.add_argument(
        "--data", type=Path, required=True, metavar="DIR", help="contains DATASET/train and DATASET/test"
    )
    parser.add_argument("--checkpoint", type=Path, default=get_bundled_checkpoint("recognizer"))
    parser.add_argument("--split", choices=("train", "test"), default="test", help="use train for tuning")
    options = parser.parse_args(arguments)
    recognizers = CtcRecognizer.load(options.checkpoint), CtcRecognizer.load(get_bundled_checkpoint("reader"))
    rows = [["Dataset", "Lines", "Recognizer", "Baseline"]]
    for dataset in (CINNAMON, VNONDB, IAM):
        lines = load_labeled_lines(options.data / dataset / options.split)
        images, labels = [line.load_image() for line in lines], [line.text for line in lines]
        cers = [f"{compute_cer(labels, model.predict_images(images)):.1f}" for model in recognizers]
        rows.append([dataset, str(len(lines)), *cers])
    print(format_markdown_table(rows))


if __name__ == "__main__":
    sys.exit(run_command(main))
