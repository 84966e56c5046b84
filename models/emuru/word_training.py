"""The training task of Emuru's word variant. An example has several words, which share one encoded reference."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from handwriting.pen.generator import Pen
from handwriting.style.parameters import UPRIGHT_PEN
from handwriting.utils.rng import choose_random
from models.batching import pad_rows, stack_ink
from models.data.examples import REAL_FRACTION, TrainingExample, get_max_word_width
from models.data.text import TrainingTextSampler
from models.data.words import load_real_examples, sample_pen_example, sample_reference_window
from models.emuru.word import UNALIGNED, WordBatch, WordEmuru
from models.generator_model import encode_texts
from models.optimization import OptimizationConfig
from models.style_estimator.model import stack_style_parameters
from models.training.generator_setup import render_samples
from models.training.task import Task, TaskConfig
from models.vae.model import COLUMN_PIXELS

_WORDS_PER_EXAMPLE = 6
_WORDS_PER_PEN_WRITER = 24
_OPTIMIZATION = OptimizationConfig(batch_size=16, learning_rate=2e-3)


def _sample_examples(
    pen: Pen, text_sampler: TrainingTextSampler, real_examples: Sequence[TrainingExample], rng: np.random.Generator
) -> Iterator[TrainingExample]:
    while True:
        if real_examples and rng.random() < REAL_FRACTION:
            sources = [choose_random(rng, real_examples) for _ in range(3)]
        else:
            sources = [sample_pen_example(pen, text_sampler, _WORDS_PER_PEN_WRITER, rng)]
        for source in sources:
            words = sorted(source.word_images, key=lambda word: word.ink_mask.shape[1])  # minimizes padding
            for start in range(0, len(words), _WORDS_PER_EXAMPLE):
                reference = sample_reference_window(source, rng)
                yield replace(source, word_images=words[start : start + _WORDS_PER_EXAMPLE], reference=reference)


def _align_tokens(spans: np.ndarray | None, column_count: int) -> Tensor:
    """Return the token index of the letter in each column, and then of the end token. Token 0 is the separator."""
    if spans is None:
        return torch.full((column_count + 1,), UNALIGNED)
    boundaries = (spans[:-1, 1] + spans[1:, 0]) / 2
    letter_indices = np.searchsorted(boundaries, (np.arange(column_count) + 0.5) * COLUMN_PIXELS)
    return torch.from_numpy(1 + np.append(letter_indices, len(spans)))


def collate_words(model: WordEmuru, examples: Sequence[TrainingExample]) -> WordBatch:
    """Pad, tokenize and align `examples` on the CPU."""
    words = [word for example in examples for word in example.word_images]
    column_counts = [-(-word.ink_mask.shape[1] // COLUMN_PIXELS) for word in words]
    token_indices = [_align_tokens(word.letter_spans, count) for word, count in zip(words, column_counts, strict=True)]
    styles = [example.style_parameters for example in examples if example.style_parameters]
    return WordBatch(
        targets=stack_ink([word.ink_mask for word in words], COLUMN_PIXELS),
        column_counts=torch.tensor(column_counts),
        characters=encode_texts([word.text for word in words], model.config.alphabet),
        token_indices=pad_rows(token_indices, value=UNALIGNED),
        reference_indices=torch.tensor([row for row, example in enumerate(examples) for _ in example.word_images]),
        references=stack_ink([example.reference for example in examples if example.reference is not None], 1),
        style_parameters=stack_style_parameters(styles, model.config.habits),
    )


def build_word_task(model: WordEmuru, config: TaskConfig) -> Task:
    """Return the task that fine-tunes `model` on upright words."""
    pen = config.build_pen(UPRIGHT_PEN)
    text_sampler = config.build_text_sampler(pen.supports_character)
    sample_examples = partial(_sample_examples, pen, text_sampler, load_real_examples(config.real_lines, upright=True))
    render = partial(render_samples, model, config)
    return Task(
        model, _OPTIMIZATION, sample_examples, get_max_word_width, render, collate=partial(collate_words, model)
    )
