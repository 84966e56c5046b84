"""Repeat the ablation of the CONSTANT talk at compact size. Each arm adds one component.

All arms train from the same random weights on the same batches. They are scored on first attempts, without read-back.
"""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks.common import add_recipe_options, build_benchmark_requests, load_benchmark_recipe
from benchmarks.generators import measure_cer
from benchmarks.style import StyleEvaluator
from handwriting.utils.cli import Parser, parse_positive_int, run_command
from handwriting.utils.storage import create_writable_directory
from models.checkpoint import get_bundled_checkpoint, is_training_finished
from models.constant.segment import SegmentConstant
from models.generator_model import AnyGeneratorModel
from models.inference.loading import create_line_generator
from models.recognizer.ctc import CtcRecognizer
from models.train import train
from models.training.generator_setup import build_initial_model
from models.training.task import TaskConfig

_LINE_COUNT = 200
_OVERRIDES_BY_ARM: dict[str, dict[str, Any]] = {  # by directory name; they disable components of the compact preset
    "base": {"codes": 0, "style_contrast_weight": 0, "patch_contrast_weight": 0},
    "quantisation": {"style_contrast_weight": 0, "patch_contrast_weight": 0},
    "style-contrast": {"patch_contrast_weight": 0},
    "patch-contrast": {},
}


def _train_variant(
    full_model: AnyGeneratorModel, overrides: dict[str, Any], directory: Path, arguments: Sequence[str]
) -> None:
    if is_training_finished(directory):
        return
    model, initial_checkpoint = SegmentConstant(full_model.config.model_copy(update=overrides)), directory / "start"
    model.load_state_dict(full_model.state_dict(), strict=False)  # the base arm has no codebook
    create_writable_directory(initial_checkpoint)
    model.save(initial_checkpoint)
    train(["constant", "--init", str(initial_checkpoint), "--out", str(directory), *arguments])


def main(arguments: Sequence[str]) -> None:
    """Train the arms, and print the CER and the style accuracy of each."""
    parser = Parser("benchmarks.constant_ablation", __doc__)
    parser.add_argument("--real", type=Path, required=True, metavar="DATA", help="style references with writer ids")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="finished arms in it are reused")
    parser.add_argument("--steps", type=parse_positive_int, default=1500)
    add_recipe_options(parser)
    options = parser.parse_args(arguments)
    recipe = load_benchmark_recipe(options.recipe, options.text, options.set)
    torch.manual_seed(0)
    full_model = build_initial_model("constant", TaskConfig("compact", [recipe.text], recipe.pen, recipe.augment))
    learning_rate = SegmentConstant.presets["compact"][1].learning_rate  # --init defaults to the lower fine-tuning rate
    train_arguments = ["--recipe", options.recipe, "--steps", str(options.steps), "--learning-rate", str(learning_rate)]
    for name, overrides in _OVERRIDES_BY_ARM.items():
        _train_variant(full_model, overrides, options.out / name, train_arguments)

    requests = build_benchmark_requests(recipe, _LINE_COUNT, options.real)
    recognizer, style_evaluator = (
        CtcRecognizer.load(get_bundled_checkpoint("reader")),
        StyleEvaluator(options.real, recipe),
    )
    for name in _OVERRIDES_BY_ARM:
        generator = create_line_generator(
            SegmentConstant.load(options.out / name), recognizer, confidence=None, attempts=1
        )
        cer = measure_cer(generator, requests, recognizer)
        print(f"{name}: unfiltered CER {cer:.1%}, style {style_evaluator.score_generator(generator)}", flush=True)


if __name__ == "__main__":
    sys.exit(run_command(main))
