"""CONSTANT's training tasks. In the paper and word variants, an example is a word and a reference by its writer."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from handwriting.pen.generator import Pen
from handwriting.style.parameters import UPRIGHT_PEN, VARIED_PEN
from handwriting.types import InkMask
from handwriting.utils.rng import choose_random
from models.batching import stack_ink
from models.constant.config import PRESETS, WIDTH_MULTIPLE
from models.constant.encoders import stack_style_images
from models.constant.model import Constant
from models.constant.paper import PaperBatch, PaperConstant, resize_to_word_box
from models.constant.word import WordBatch, WordConstant
from models.constant.word_training import WORD_OPTIMIZATION, add_word_inputs
from models.data.examples import REAL_FRACTION, TrainingExample, get_max_word_width
from models.data.text import TrainingTextSampler
from models.data.words import load_real_examples, sample_pen_example, sample_reference_window
from models.training.generator_setup import build_initial_model, build_segment_task, render_samples
from models.training.task import Task, TaskConfig

_WORDS_PER_WRITER = 4


def sample_word_examples(
    pen: Pen, text_sampler: TrainingTextSampler, real_examples: Sequence[TrainingExample], rng: np.random.Generator
) -> Iterator[TrainingExample]:
    """Yield single words indefinitely, each with its own window of the writer's reference."""
    while True:
        if real_examples and rng.random() < REAL_FRACTION:
            example = choose_random(rng, real_examples)
        else:
            example = sample_pen_example(pen, text_sampler, _WORDS_PER_WRITER, rng)
        for index in rng.permutation(len(example.word_images))[:_WORDS_PER_WRITER]:
            yield replace(
                example, word_images=[example.word_images[index]], reference=sample_reference_window(example, rng)
            )


def _collate_images(
    model: Constant[Any, Any], examples: Sequence[TrainingExample], targets: Sequence[InkMask]
) -> PaperBatch:
    """Pad and tokenize single-word `examples` on the CPU, with `targets` as their images."""
    tokenizer = model.network.tokenizer
    token_ids, token_mask = tokenizer.pad([tokenizer.encode(example.word_images[0].text) for example in examples])
    references = [example.reference for example in examples if example.reference is not None]
    return PaperBatch(
        targets=stack_ink(targets, WIDTH_MULTIPLE),
        target_views=stack_style_images(targets, model.config),
        references=stack_style_images(references, model.config),
        token_ids=token_ids,
        token_mask=token_mask,
        writers=torch.tensor([example.writer for example in examples]),
    )


def collate_word_boxes(model: PaperConstant, examples: Sequence[TrainingExample]) -> PaperBatch:
    """Collate single-word `examples`, each stretched to its word box."""
    words = [example.word_images[0] for example in examples]
    targets = [resize_to_word_box(word.ink_mask, model.config.letter_pixels * len(word.text)) for word in words]
    return _collate_images(model, examples, targets)


def collate_words(model: WordConstant, examples: Sequence[TrainingExample]) -> WordBatch:
    """Collate single-word `examples` at their natural widths."""
    batch = _collate_images(model, examples, [example.word_images[0].ink_mask for example in examples])
    return add_word_inputs(batch, examples, model.config.habits)


def build_constant_task(config: TaskConfig) -> Task:
    """Return the task of `models.train constant`."""
    model = build_initial_model("constant", config)
    collate: Callable[[list[TrainingExample]], object]
    if isinstance(model, PaperConstant):
        _, optimization_config = PRESETS["paper"]
        pen_config, collate = VARIED_PEN, partial(collate_word_boxes, model)
    elif isinstance(model, WordConstant):
        pen_config, optimization_config, collate = UPRIGHT_PEN, WORD_OPTIMIZATION, partial(collate_words, model)
    else:
        return build_segment_task(model, config)
    pen = config.build_pen(pen_config)
    text_sampler = config.build_text_sampler(pen.supports_character)
    real_examples = load_real_examples(config.real_lines, upright=pen_config is UPRIGHT_PEN)
    return Task(
        model,
        optimization_config,
        sample_examples=partial(sample_word_examples, pen, text_sampler, real_examples),
        get_size=get_max_word_width,
        render_samples=partial(render_samples, model, config),
        get_group=attrgetter("writer"),
        collate=collate,
    )
