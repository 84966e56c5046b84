"""Measure style transfer: classifiers trained on real lines of 20 writers predict the writer of generated lines.

Three lines of each writer are the style references. The classifiers are trained on that writer's other lines.
"""

import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from benchmarks.common import add_recipe_options, load_benchmark_recipe, load_cpu_generator, sample_benchmark_texts
from handwriting.datasets.labeled_line import LabeledLine
from handwriting.datasets.loading import load_labeled_lines
from handwriting.image.normalization import extract_ink
from handwriting.image.ops import repeat_to_width, sample_window, scale_onto_canvas
from handwriting.style.sampler import build_style_reference
from handwriting.types import Generator, InkMask, LineRequest
from handwriting.utils.cli import Parser, run_command
from handwriting.utils.rng import choose_random
from models.batching import stack_ink
from ocr_eval.image_quality.writer_classifier import HingeClassifier, normalize_strokes
from pipeline.recipe import Recipe

_WRITER_COUNT = 20
_REFERENCES_PER_WRITER = 3
_LINES_PER_REFERENCE = 8
_MIN_TEXT_LENGTH = 35
_CNN_TRAINING_STEPS = 1500
_CNN_CROP_WIDTH_PIXELS = 160


def _sample_augmented_crop(ink_mask: InkMask, rng: np.random.Generator) -> InkMask:
    """Return a random crop of `ink_mask`, slightly scaled and shifted, and binarized."""
    window = repeat_to_width(sample_window(ink_mask, 2 * _CNN_CROP_WIDTH_PIXELS, rng), 2 * _CNN_CROP_WIDTH_PIXELS)
    window = scale_onto_canvas(window, rng.uniform(0.9, 1), 32, 32 + rng.uniform(-2, 2))
    return np.where(sample_window(window, _CNN_CROP_WIDTH_PIXELS, rng) > 127, 255, 0).astype(np.uint8)


class CnnClassifier:
    """A writer classifier with learned features: four convolutions and global average pooling."""

    def __init__(self, ink_masks: Sequence[InkMask], writer_ids: Sequence[int]) -> None:
        layers: list[nn.Module] = []
        for in_channels, out_channels, kernel_size in ((1, 16, 5), (16, 32, 3), (32, 48, 3), (48, 64, 3)):
            convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride=2, padding=kernel_size // 2)
            layers += [convolution, nn.BatchNorm2d(out_channels), nn.ReLU()]
        self._network = nn.Sequential(
            *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, max(writer_ids) + 1)
        )
        self._network.to(memory_format=torch.channels_last)
        optimizer = torch.optim.AdamW(self._network.parameters(), weight_decay=0.05)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-3, total_steps=_CNN_TRAINING_STEPS)
        masks_by_writer = defaultdict(list)
        for ink_mask, writer_id in zip(ink_masks, writer_ids, strict=True):
            masks_by_writer[writer_id].append(ink_mask)
        targets, rng = torch.tensor(list(masks_by_writer)), np.random.default_rng(0)
        for _ in range(_CNN_TRAINING_STEPS):
            crops = [_sample_augmented_crop(choose_random(rng, masks), rng) for masks in masks_by_writer.values()]
            loss = functional.cross_entropy(self._network(stack_ink(crops, 1)), targets, label_smoothing=0.1)
            optimizer.zero_grad()
            loss.backward()  # type: ignore[no-untyped-call]
            optimizer.step()
            scheduler.step()
        self._network.eval()

    def predict_writer(self, ink_mask: InkMask) -> int:
        """Return the id of the most probable writer."""
        return int(self._network(stack_ink([ink_mask], 1)).argmax())


def _load_lines_by_writer(path: Path) -> list[list[LabeledLine]]:
    """Return the long lines of the writers who have the most of them."""
    lines_by_writer = defaultdict(list)
    for line in load_labeled_lines(path):
        if len(line.text) >= _MIN_TEXT_LENGTH:
            lines_by_writer[line.writer].append(line)
    return sorted(lines_by_writer.values(), key=len, reverse=True)[:_WRITER_COUNT]


class StyleEvaluator:
    """Trains two writer classifiers on the real lines at `path`, and reports their accuracy on other lines."""

    def __init__(self, path: Path, recipe: Recipe) -> None:
        torch.manual_seed(0)
        self._references: list[tuple[LabeledLine, int]] = []  # with the writer id
        ink_masks, writer_ids = [], []
        for writer_id, lines in enumerate(lines_by_writer := _load_lines_by_writer(path)):
            self._references += [(line, writer_id) for line in lines[:_REFERENCES_PER_WRITER]]
            for line in lines[_REFERENCES_PER_WRITER:]:
                ink_masks.append(normalize_strokes(extract_ink(line.load_image())))
                writer_ids.append(writer_id)
        writer_count = len(lines_by_writer)
        print(
            f"{writer_count} writers, {len(ink_masks)} training lines; chance level {1 / writer_count:.0%}", flush=True
        )
        self._predictors = {
            "hinge": HingeClassifier(ink_masks, writer_ids).predict_writer,
            "CNN": CnnClassifier(ink_masks, writer_ids).predict_writer,
        }
        self._texts = sample_benchmark_texts(recipe, len(self._references) * _LINES_PER_REFERENCE)

    def _format_accuracies(self, examples: Sequence[tuple[InkMask, int]]) -> str:
        examples = [(normalize_strokes(ink_mask), writer_id) for ink_mask, writer_id in examples]
        accuracies = [
            f"{name} {np.mean([predict_writer(ink_mask) == writer_id for ink_mask, writer_id in examples]):.1%}"
            for name, predict_writer in self._predictors.items()
        ]
        return f"{', '.join(accuracies)} ({len(examples)} lines)"

    def score_references(self) -> str:
        """Return the formatted accuracies on the real style references."""
        return self._format_accuracies(
            [(extract_ink(line.load_image()), writer_id) for line, writer_id in self._references]
        )

    def score_generator(self, generator: Generator, *, shuffle_references: bool = False) -> str:
        """Return the formatted accuracies on generated lines. `shuffle_references` gives the chance-level control."""
        styles = [build_style_reference(line) for line, _ in self._references] * _LINES_PER_REFERENCE
        expected_ids = [writer_id for _, writer_id in self._references] * _LINES_PER_REFERENCE
        if shuffle_references:
            styles = [styles[index] for index in np.random.default_rng(0).permutation(len(styles))]
        requests = [
            LineRequest(text, seed, style) for seed, (text, style) in enumerate(zip(self._texts, styles, strict=True))
        ]
        pairs = zip(generator.generate(requests).lines, expected_ids, strict=True)
        return self._format_accuracies([(line.ink_mask, writer_id) for line, writer_id in pairs if line])


def main(arguments: Sequence[str]) -> None:
    """Print the accuracies on real lines, and on lines generated from matching and from shuffled references."""
    parser = Parser("benchmarks.style", __doc__)
    parser.add_argument("--real", type=Path, required=True, metavar="DATA", help="lines with writer ids")
    parser.add_argument("--generator", choices=("emuru", "constant"), default="emuru")
    add_recipe_options(parser)
    options = parser.parse_args(arguments)
    recipe = load_benchmark_recipe(options.recipe, options.text, options.set)
    generator, evaluator = load_cpu_generator(recipe, options.generator), StyleEvaluator(options.real, recipe)
    print("real:", evaluator.score_references(), flush=True)
    print("matching references:", evaluator.score_generator(generator), flush=True)
    print("shuffled references:", evaluator.score_generator(generator, shuffle_references=True))


if __name__ == "__main__":
    sys.exit(run_command(main))
