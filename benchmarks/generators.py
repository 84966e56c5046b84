"""Measure each generator's CER before filtering, its rejection rate, and its accepted lines per second on one core.

The pen is the baseline. Lines have about 40 characters and are not augmented.
"""

import sys
import time
from collections.abc import Sequence
from pathlib import Path

import cv2
import torch

from benchmarks.common import (
    add_recipe_options,
    build_benchmark_requests,
    load_benchmark_recipe,
    load_cpu_generator,
)
from handwriting.types import Generator, LineRequest
from handwriting.utils.cli import Parser, parse_positive_int, run_command
from models.checkpoint import get_bundled_checkpoint
from models.inference.loading import create_line_generator
from models.recognizer.ctc import CtcRecognizer
from models.registry import load_generator_model
from ocr_eval.metrics import count_errors
from pipeline import GENERATORS, GeneratorName
from pipeline.job import fetch_checkpoints
from pipeline.recipe import Recipe


def measure_cer(generator: Generator, requests: Sequence[LineRequest], recognizer: CtcRecognizer) -> float:
    """Return the CER of `recognizer` on generated lines, as a fraction. A failed line counts as an empty prediction."""
    lines = generator.generate(requests).lines
    predictions = iter(recognizer.predict([recognizer.preprocess(255 - line.ink_mask) for line in lines if line]))
    edit_count = sum(
        count_errors(request.text, next(predictions) if line else "").character_edits
        for request, line in zip(requests, lines, strict=True)
    )
    return edit_count / sum(len(request.text) for request in requests)


def _load_unfiltered_generator(recipe: Recipe, name: GeneratorName) -> Generator:
    """Load the neural generator `name` so that it accepts every first attempt."""
    paths = fetch_checkpoints(recipe)
    model = load_generator_model(name, paths[name]).prepare_for_inference(torch.device("cpu"))
    recognizer, steps = CtcRecognizer.load(paths["reader"]), recipe.generators[name].steps
    return create_line_generator(model, recognizer, confidence=None, attempts=1, steps=steps)


def main(arguments: Sequence[str]) -> None:
    """Print one line of results for each generator."""
    parser = Parser("benchmarks.generators", __doc__)
    add_argument = parser.add_argument
    add_argument("--styles", type=Path, metavar="DATA", help="style references (default: pen lines)")
    add_argument("--lines", type=parse_positive_int, default=200)
    add_argument("--generator", choices=GENERATORS, help="default: every generator of the recipe")
    add_argument("--recognizer", type=Path, metavar="CHECKPOINT", help="measures the CER (default: bundled)")
    add_recipe_options(parser)
    options = parser.parse_args(arguments)
    cv2.setNumThreads(1)
    recipe = load_benchmark_recipe(options.recipe, options.text, options.set)
    recognizer = CtcRecognizer.load(options.recognizer or get_bundled_checkpoint("reader"))
    requests = build_benchmark_requests(recipe, options.lines, options.styles)
    for name in [options.generator] if options.generator else reversed(recipe.generator_fractions):
        generator = load_cpu_generator(recipe, name)
        unfiltered_generator = generator if name == "pen" else _load_unfiltered_generator(recipe, name)
        cer = measure_cer(unfiltered_generator, requests, recognizer)  # also warms up the fonts and the kernels
        start_time = time.perf_counter()
        lines, stats = generator.generate(requests)
        seconds = time.perf_counter() - start_time
        accepted_count = sum(line is not None for line in lines)
        print(
            f"{name}: unfiltered CER {cer:.1%}, {accepted_count / seconds:.1f} accepted lines/s, "
            f"{stats.rejected.total() / stats.attempted:.1%} of word attempts rejected, "
            f"{1 - accepted_count / len(requests):.1%} of lines failed"
        )


if __name__ == "__main__":
    sys.exit(run_command(main))
