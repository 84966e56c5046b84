"""The style estimator's training task: pen lines, whose style parameters are known, degraded to resemble scans."""

from collections.abc import Iterator
from functools import partial

import cv2
import numpy as np

from handwriting.image.normalization import deskew
from handwriting.image.ops import remap, repeat_to_width, resize_to_height, sample_window
from handwriting.pen.generator import Pen
from handwriting.style.parameters import VARIED_PEN, StyleParameters, get_style_parameters
from handwriting.types import InkMask
from handwriting.utils.rng import sample_seed
from models.data.distortions import sample_warp_field
from models.data.text import TrainingTextSampler
from models.optimization import OptimizationConfig
from models.style_estimator.model import StyleEstimator, StyleEstimatorConfig, scale_for_estimator
from models.training.task import Task, TaskConfig

_OPTIMIZATION_CONFIG = OptimizationConfig(batch_size=24, learning_rate=3e-3)
_WINDOW_WIDTH = 600
_LINE_LENGTH = 56
_LOWERCASE_LINE_FRACTION = 0.8  # digits and capitals reveal few style parameters, so most lines avoid them


def _degrade_ink(ink_mask: InkMask, rng: np.random.Generator) -> InkMask:
    warp_x, warp_y = sample_warp_field(len(ink_mask), ink_mask.shape[1], rng.uniform(0, 0.8), rng)
    y, x = np.indices(ink_mask.shape, np.float32)
    warped = remap(ink_mask, x + warp_x, y + warp_y, cv2.INTER_LINEAR)
    resized = resize_to_height(warped, rng.uniform(42, 64))
    intensities = np.interp(np.arange(256), [rng.uniform(10, 45), rng.uniform(160, 240)], [0, 255])
    return np.asarray(cv2.LUT(resized, intensities.astype(np.uint8)), np.uint8)


def _sample_text(text_sampler: TrainingTextSampler, rng: np.random.Generator) -> str:
    text, candidate_count = "", 3 if rng.random() < _LOWERCASE_LINE_FRACTION else 1
    while len(text) < _LINE_LENGTH:
        candidates = (text_sampler.sample_line(rng) for _ in range(candidate_count))
        text += " " + max(candidates, key=lambda line: sum(map(str.islower, line)) / len(line))
    return text[: _LINE_LENGTH + 1].strip()


def _sample_examples(
    pen: Pen, text_sampler: TrainingTextSampler, rng: np.random.Generator
) -> Iterator[tuple[InkMask, StyleParameters]]:
    while True:
        seed = sample_seed(rng)
        ink_mask = deskew(pen.render_line(_sample_text(text_sampler, rng), seed).ink_mask)
        window = sample_window(scale_for_estimator(_degrade_ink(ink_mask, rng)), _WINDOW_WIDTH, rng)
        yield repeat_to_width(window, _WINDOW_WIDTH), get_style_parameters(pen.sample_style(seed))


def build_style_estimator_task(config: TaskConfig) -> Task:
    """Return the task of `models.train gauge`."""
    config.check_no_real_lines("gauge")
    pen = config.build_pen(VARIED_PEN)
    checkpoint = config.init_checkpoint
    model = StyleEstimator.load(checkpoint) if checkpoint else StyleEstimator(StyleEstimatorConfig())
    sample_examples = partial(_sample_examples, pen, config.build_text_sampler(pen.supports_character))
    return Task(model, _OPTIMIZATION_CONFIG, sample_examples, collate=model.collate)
