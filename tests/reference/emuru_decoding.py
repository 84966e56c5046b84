"""Emuru's original decoding loop, and the cached decoder with the same fixed step count."""

from collections.abc import Sequence
from typing import override

import torch
from torch import Tensor

from models.emuru.decoding import generate_columns
from models.emuru.paper import BLANK_RUN_LENGTH, BlankRunCriterion, PaperEmuru

type TextPair = tuple[str, str]  # the reference's text and the target text


def decode_without_cache(model: PaperEmuru, texts: TextPair, prefix: Tensor, step_count: int) -> Tensor:
    """Return the columns of one line. Every step reruns the encoder, the whole decoder and the stopping check."""
    columns = prefix
    for _ in range(step_count):
        predictions = model.network(*model.network.tokenize([texts], prefix.device), columns[None])
        columns = torch.cat([columns, predictions[:, -1]])
        model.blank_classifier(columns).unfold(0, min(BLANK_RUN_LENGTH, len(columns)), 1).all(dim=1).any().item()
    return columns[len(prefix) :]


class _IgnoredCriterion(BlankRunCriterion):
    @override
    def update(self, step: int, rows: Tensor, states: Tensor, columns: Tensor) -> Tensor:
        return 0 * super().update(step, rows, states, columns)


def decode_with_cache(
    model: PaperEmuru, texts: Sequence[TextPair], prefixes: Sequence[Tensor], step_count: int
) -> Tensor:
    """Return the columns of a batch of lines. The stopping criterion is evaluated but ignored."""
    decoder = model.start_decoding(texts, prefixes, step_count)
    criterion = _IgnoredCriterion(model.blank_classifier, texts, prefixes)
    noise = prefixes[0].new_zeros(len(texts), step_count, prefixes[0].shape[1])
    return generate_columns(decoder, model.predict_columns, criterion, noise)[0]
