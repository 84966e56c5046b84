"""Compare generated text with test labels, and measure the pen's rate, with and without conventions and backgrounds."""

import sys
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import cv2
import regex

from handwriting.datasets.loading import load_labeled_lines
from handwriting.text.config import MARK_PATTERN
from handwriting.utils.cli import Parser, run_command
from ocr_eval.results import format_markdown_table
from pipeline.adaptation import adapt_recipe
from pipeline.generation import build_shard_function
from pipeline.job import JobSpec, build_text_sampler
from pipeline.recipe import load_recipe
from pipeline.sharding import plan_shard

_TEXT_COUNT = 2000
_BATCH_SIZE = 64
_PEN_ONLY = ("generators.emuru.share=0", "generators.constant.share=0")


def _count_mark_contexts(lines: Sequence[str]) -> Counter[str]:
    """Count each mark together with whether a space precedes and follows it."""
    pattern = regex.compile(rf"(?<=( ?)){MARK_PATTERN}(?=( ?))")
    return Counter(match[1] + match[0] + match[2] for line in lines for match in pattern.finditer(line))


def _compute_mark_distance(labels: Sequence[str], lines: Sequence[str]) -> float:
    """Return the L1 distance between the frequencies of marks in context, per 100 characters."""
    (first, first_length), (second, second_length) = (
        (_count_mark_contexts(texts), sum(map(len, texts))) for texts in (labels, lines)
    )
    return 100 * sum(abs(first[key] / first_length - second[key] / second_length) for key in first | second)


def main(arguments: Sequence[str]) -> None:
    """Print a table with one row for each way of adapting the recipe."""
    parser = Parser("benchmarks.adaptation", __doc__)
    parser.add_argument("--real", type=Path, required=True, metavar="DIR", help="contains train/ and test/")
    parser.add_argument("--recipe", default="vietnamese")
    parser.add_argument("--batches", type=int, default=10, help=f"of {_BATCH_SIZE} timed lines (default: %(default)s)")
    options = parser.parse_args(arguments)
    cv2.setNumThreads(1)
    train = load_labeled_lines(options.real / "train")
    labels = [line.text for line in load_labeled_lines(options.real / "test")]
    variants = {"Neither": ("adapt.conventions=false", "adapt.backgrounds=false"), "Both": ()}
    recipes = {
        name: adapt_recipe(load_recipe(options.recipe, [*_PEN_ONLY, *overrides]), {}, train)[0]
        for name, overrides in variants.items()
    }
    samplers = {name: build_text_sampler(recipe) for name, recipe in recipes.items()}
    functions = {name: build_shard_function(JobSpec(recipes[name]), samplers[name]) for name in recipes}
    seconds = dict.fromkeys(recipes, 0.0)
    for index in range(options.batches + 1):  # interleaved, so that other load affects both alike
        for name, recipe in recipes.items():
            start_time = time.process_time()
            functions[name](plan_shard(recipe, index, index * _BATCH_SIZE, (index + 1) * _BATCH_SIZE))
            seconds[name] += time.process_time() - start_time if index else 0  # the first batch fills the caches
    rows = [["Conventions and backgrounds", "Mark distance", "Lines per core-second"]]
    for name, sampler in samplers.items():
        distance = _compute_mark_distance(labels, list(map(sampler.sample_line, range(_TEXT_COUNT))))
        rows.append([name, f"{distance:.2f}", f"{options.batches * _BATCH_SIZE / seconds[name]:.0f}"])
    print(format_markdown_table(rows))


if __name__ == "__main__":
    sys.exit(run_command(main))
