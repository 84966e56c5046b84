"""What CONSTANT's word variant adds to the paper's training batches: layouts, letter forms and style parameters."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from models.batching import pad_rows
from models.constant.paper import PaperBatch
from models.constant.word import WordBatch
from models.data.examples import TrainingExample, WordImage
from models.optimization import OptimizationConfig
from models.style_estimator.model import stack_style_parameters
from models.vae.model import COLUMN_PIXELS

WORD_OPTIMIZATION = OptimizationConfig(batch_size=48, learning_rate=2.5e-3, ema_decay=0.998)


def _compute_layout(word: WordImage) -> Tensor:
    assert word.letter_spans is not None
    lefts, rights = word.letter_spans.T
    gaps, margins = lefts - np.append(0, rights[:-1]), np.full(len(lefts), word.ink_mask.shape[1] - rights[-1])
    return torch.from_numpy(np.stack([gaps, rights - lefts, margins], axis=1) / COLUMN_PIXELS).float()


def add_word_inputs(
    batch: PaperBatch, examples: Sequence[TrainingExample], parameter_names: Sequence[str]
) -> WordBatch:
    """Extend `batch`, which was collated from the single-word `examples`."""
    words = [example.word_images[0] for example in examples]
    form_ids = np.zeros(batch.token_ids.shape, np.int64)
    for row, word in enumerate(words):
        for position, ids in enumerate(word.forms):
            form_ids[row, position, : len(ids)] = ids[: form_ids.shape[2]]
    styles = [example.style_parameters for example in examples if example.style_parameters]
    style_parameters = stack_style_parameters(styles, parameter_names)
    return WordBatch(batch, pad_rows(list(map(_compute_layout, words))), torch.from_numpy(form_ids), style_parameters)
