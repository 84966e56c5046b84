"""Emuru's training tasks. The paper variant trains on font lines: short ones first, and long ones in a second stage."""

import logging
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch

from handwriting.datasets.labeled_line import LabeledLine
from handwriting.image.normalization import extract_line_ink
from handwriting.image.ops import fill_height, has_writing
from handwriting.types import InkMask
from handwriting.utils.errors import UserError
from handwriting.utils.rng import choose_random, create_rng
from models.batching import stack_ink
from models.data.examples import REAL_FRACTION
from models.data.font_lines import FontLineConfig, FontLineSampler
from models.emuru.config import PRESETS
from models.emuru.paper import BLANK_RUN_LENGTH, BlankClassifier, LineBatch, PaperEmuru
from models.emuru.word import WordEmuru
from models.emuru.word_training import build_word_task
from models.training.generator_setup import build_initial_model, build_segment_task, render_samples
from models.training.task import Task, TaskConfig
from models.vae.model import COLUMN_PIXELS

logger = logging.getLogger(__name__)

type LineExample = tuple[InkMask, str]  # an ink mask or an inverted RGB image, and its text

_SHORT_LINE_CONFIG = FontLineConfig(word_count_range=(4, 7), width=768, rarity_exponent=1)
_LONG_LINE_CONFIG = FontLineConfig(word_count_range=(1, 32), width=2048, rarity_exponent=1, is_distorted=False)
_BLANK_CLASSIFIER_LINE_COUNT = 16


def _sample_lines(
    sampler: FontLineSampler, real_examples: Sequence[LineExample], rng: np.random.Generator
) -> Iterator[LineExample]:
    while True:
        if real_examples and rng.random() < REAL_FRACTION:
            yield choose_random(rng, real_examples)
        else:
            line = sampler.sample_line(rng)
            yield 255 - line.image, line.text


def _build_real_examples(lines: Sequence[LabeledLine]) -> list[LineExample]:
    padding = ((0, 0), (0, (BLANK_RUN_LENGTH + 2) * COLUMN_PIXELS))  # the model must learn to end with a blank run
    extracted = ((extract_line_ink(line.load_image()), line.text) for line in lines)
    padded = [(np.pad(fill_height(ink_mask), padding), text) for ink_mask, text in extracted if has_writing(ink_mask)]
    examples = [(ink_mask, text) for ink_mask, text in padded if ink_mask.shape[1] <= _LONG_LINE_CONFIG.width]
    if lines and not examples:
        raise UserError(f"{lines[0].source}: this and every other line is blank or too long; use shorter lines")
    if skipped_count := len(lines) - len(examples):
        logger.info("Skipping %d lines that are blank, or over 30 times as wide as high.", skipped_count)
    return examples


def collate_lines(model: PaperEmuru, examples: Sequence[LineExample]) -> LineBatch:
    """Pad and tokenize `examples` on the CPU."""
    images = [np.broadcast_to(np.atleast_3d(image), (*image.shape[:2], 3)) for image, _ in examples]
    widths = torch.tensor([image.shape[1] for image in images])
    return LineBatch(stack_ink(images, 1), widths, *model.network.tokenize([("", text) for _, text in examples]))


def _fit_blank_classifier(model: PaperEmuru, sampler: FontLineSampler) -> None:
    """Fit the classifier's token and threshold, which are specific to one VAE."""
    rng = create_rng(0, "padding token")
    lines = [sampler.sample_line(rng) for _ in range(_BLANK_CLASSIFIER_LINE_COUNT)]
    columns = torch.cat([model.encode_posteriors(list(stack_ink([255 - line.image], 1)))[0][0] for line in lines])
    has_ink = [line.ink_mask.reshape(len(line.ink_mask), -1, COLUMN_PIXELS).any(axis=(0, 2)) for line in lines]
    classifier = BlankClassifier.fit(columns, torch.tensor(~np.concatenate(has_ink)))
    model.network.padding_token, model.network.padding_token_threshold = classifier


def _build_paper_task(model: PaperEmuru, config: TaskConfig) -> Task:
    preset, optimization_config = PRESETS["paper"]
    input_noise = 0 if config.long_lines else preset.input_noise
    if input_noise != model.config.input_noise:
        model = model.copy_with_config(input_noise=input_noise)
    sampler = config.build_font_line_sampler(_LONG_LINE_CONFIG if config.long_lines else _SHORT_LINE_CONFIG)
    if not config.init_checkpoint:
        _fit_blank_classifier(model, sampler)
    return Task(
        model,
        optimization_config,
        sample_examples=partial(_sample_lines, sampler, _build_real_examples(config.real_lines)),
        get_size=lambda example: example[0].shape[1],
        render_samples=partial(render_samples, model, config),
        collate=partial(collate_lines, model),
    )


def build_emuru_task(config: TaskConfig) -> Task:
    """Return the task of `models.train emuru`."""
    model = build_initial_model("emuru", config)
    if isinstance(model, PaperEmuru):
        return _build_paper_task(model, config)
    if isinstance(model, WordEmuru):
        return build_word_task(model, config)
    return build_segment_task(model, config)
