"""Emuru's word variant, as in version 0.2.0: single upright words, conditioned on estimated style parameters."""

from collections.abc import Sequence
from typing import NamedTuple, override

import torch
from torch import Tensor, nn
from torch.nn import functional

from handwriting.image.ops import REFERENCE_WIDTH
from handwriting.style.transform import remove_style_transform
from models.batching import build_length_mask
from models.device import get_device
from models.emuru.config import EmuruConfig
from models.emuru.model import END_WEIGHT, REGRESSION_WEIGHT, FlowEmuru
from models.emuru.network import Conditions, FlowNetwork, create_decoder_cache
from models.generator_model import TextRequest
from models.style_estimator.model import EstimatedStyle, stack_style_parameters

UNALIGNED = -1


class WordBatch(NamedTuple):
    """A training batch, with several words for each reference."""

    targets: Tensor  # (words, 1, 64, width)
    column_counts: Tensor  # (words,)
    characters: Tensor  # (words, length)
    token_indices: Tensor  # (words, columns + 1): the text token that each step should attend to, or UNALIGNED
    reference_indices: Tensor  # (words,)
    references: Tensor  # (references, 1, 64, REFERENCE_WIDTH)
    style_parameters: Tensor  # (references, parameters)


class ReferenceEncoding(NamedTuple):
    """The state that all words of a line share."""

    prefix_cache: Tensor  # see `FlowNetwork.encode_prefixes`
    style_parameters: Tensor


class WordNetwork(FlowNetwork):
    """A `FlowNetwork` that is conditioned on style parameters."""

    def __init__(self, config: EmuruConfig) -> None:
        super().__init__(config)
        self.from_habits = nn.Linear(len(config.habits), 2 * config.width)

    @override
    def forward(self, conditions: Conditions, prefix_cache: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
        """Return decoder states (batch, steps + 1, width), and cross-attention (batch, heads, steps + 1, tokens).

        The heads are those with an alignment loss: the first half of every layer but the first.
        """
        cache = create_decoder_cache(prefix_cache)
        output = self.run_decoder(conditions, self.embed_columns(columns), cache=cache, output_attentions=True)
        attention = torch.cat([layer[:, : layer.shape[1] // 2] for layer in output.cross_attentions[1:]], dim=1)
        return output.last_hidden_state, attention


class WordEmuru(FlowEmuru[EstimatedStyle, ReferenceEncoding]):
    """Generates words from a reference prefix and style parameters."""

    variant = "word"
    network: WordNetwork

    def __init__(self, config: EmuruConfig) -> None:
        super().__init__(config)
        self.network = WordNetwork(config)

    @override
    def compute_losses(self, batch: WordBatch) -> dict[str, Tensor]:
        config, network = self.config, self.network
        columns, prefixes = (self.encode_columns(images).contiguous() for images in (batch.targets, batch.references))
        keeps_text = torch.rand(len(columns), device=columns.device) >= config.text_dropout
        styles = network.from_habits(batch.style_parameters[batch.reference_indices])
        prefix_cache = network.encode_prefixes(prefixes + config.input_noise * torch.randn_like(prefixes))
        states, attention = network(
            network.encode_text(batch.characters, keeps_text, styles),
            prefix_cache.index_select(0, batch.reference_indices),  # the gradient of plain indexing is nondeterministic
            columns + config.input_noise * torch.randn_like(columns),
        )
        column_mask, step_mask = (build_length_mask(batch.column_counts + extra, states.shape[1]) for extra in (0, 1))
        column_states, targets = states[column_mask], columns[column_mask[:, :-1]]
        end_logits, end_targets = network.t5_to_end(states[step_mask])[:, 0], (~column_mask[step_mask]).float()
        attention = attention.take_along_dim(batch.token_indices.clamp(min=0)[:, None, :, None], dim=3)[..., 0]
        is_aligned = (batch.token_indices != UNALIGNED) & keeps_text[:, None]
        alignment = ((attention.float() + 1e-4).log().mean(dim=1) * is_aligned).sum() / is_aligned.sum().clamp(min=1)
        regression = functional.mse_loss(network.regress_columns(column_states).float(), targets)
        return {
            "regression": REGRESSION_WEIGHT * regression,
            "flow": network.flow_head.compute_errors(column_states, targets).mean(),
            "end": END_WEIGHT * functional.binary_cross_entropy_with_logits(end_logits, end_targets),
            "alignment": -config.alignment_weight * alignment,
        }

    @override
    @torch.inference_mode()
    def encode_references(self, styles: Sequence[EstimatedStyle]) -> list[ReferenceEncoding]:
        caches = [self._encode_prefix(remove_style_transform(*style), REFERENCE_WIDTH) for style in styles]
        vectors = stack_style_parameters([style.parameters for style in styles], self.config.habits)
        return list(map(ReferenceEncoding, caches, vectors.to(get_device(self)), strict=True))

    @override
    def _build_conditions(
        self, requests: Sequence[TextRequest[ReferenceEncoding]], characters: Tensor, keeps_text: Tensor
    ) -> tuple[Conditions, Tensor]:
        references = [request.reference for request in requests] * (len(characters) // len(requests))
        prefix_cache = torch.stack([reference.prefix_cache for reference in references])
        vectors = torch.stack([reference.style_parameters for reference in references]).to(prefix_cache.dtype)
        return self.network.encode_text(characters, keeps_text, self.network.from_habits(vectors)), prefix_cache
