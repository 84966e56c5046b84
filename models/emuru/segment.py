"""Emuru's segment variant. Training is teacher-forced, with fixed shapes so that it can be compiled."""

from collections.abc import Sequence
from typing import Any, NamedTuple, override

import torch
from torch import Tensor, nn
from torch.nn import functional

from models.device import compile_in_training
from models.emuru.config import EmuruConfig
from models.emuru.model import END_WEIGHT, REGRESSION_WEIGHT, FlowEmuru
from models.emuru.network import Conditions, FlowNetwork
from models.generator_model import ReferenceLine, SegmentBatch, TextRequest
from models.vae.model import COLUMN_PIXELS
from models.writer_encoder import EMBEDDING_SIZE, WriterEncoder, WriterEncoding

PREFIX_WIDTH = 112  # pixels of the reference that precede each target in the decoder
_MASKED_LOGIT = -1e4
_WRITER_CONTRAST_WEIGHT = 0.02


class ReferenceEncoding(NamedTuple):
    """The state that all segments of a line share."""

    prefix_cache: Tensor  # see `FlowNetwork.encode_prefixes`
    writer: WriterEncoding


def _attend(attention: Any, queries: Tensor, context: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Return the output of a T5 attention layer, and its log weights (batch, heads, queries, context)."""
    query, key, value = (
        projected.unflatten(2, (attention.n_heads, -1)).transpose(1, 2)
        for projected in (attention.q(queries), attention.k(context), attention.v(context))
    )
    log_weights = ((query @ key.mT).float() + bias).log_softmax(dim=-1)
    return attention.o((log_weights.exp().to(value.dtype) @ value).transpose(1, 2).flatten(2)), log_weights


@compile_in_training
def _run_decoder_block(
    block: Any, states: Tensor, position_bias: Tensor, text: Tensor, text_bias: Tensor, is_aligned: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the new `states`, and the mean log attention (batch, steps) of half the heads where `is_aligned`.

    The prefix comes first in `states`. It does not attend to the text, so a line's segments can share its cache.
    """
    self_layer, cross_layer, feed_forward = block.layer
    normed = self_layer.layer_norm(states)
    states = states + self_layer.dropout(_attend(self_layer.SelfAttention, normed, normed, position_bias)[0])
    prefix, targets = states.tensor_split([-is_aligned.shape[2]], dim=1)
    attended, log_weights = _attend(cross_layer.EncDecAttention, cross_layer.layer_norm(targets), text, text_bias)
    alignment = (log_weights[:, : log_weights.shape[1] // 2] * is_aligned).sum(dim=3).clamp(min=-12).mean(dim=1)
    return feed_forward(torch.cat([prefix, targets + cross_layer.dropout(attended)], dim=1)), alignment


class SegmentNetwork(FlowNetwork):
    """A `FlowNetwork` that is conditioned on a writer encoder."""

    def __init__(self, config: EmuruConfig) -> None:
        super().__init__(config)
        self.writer_encoder = WriterEncoder(config.alphabet, config.writer_width, config.width)
        self.from_writer = nn.Linear(EMBEDDING_SIZE, 2 * config.width)

    @override
    def forward(
        self, conditions: Conditions, prefixes: Tensor, columns: Tensor, token_indices: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return decoder states (batch, steps + 1, width), and the log attention on `token_indices` (batch, steps + 1).

        `prefixes` and `columns` are (batch, steps, column size). The states equal those of incremental decoding.
        """
        decoder = self.T5.decoder
        prefix_inputs = self.embed_columns(prefixes) + self.in_target.weight[0]
        states = torch.cat([prefix_inputs, self.embed_columns(columns) + conditions.offset], dim=1).float()
        length = states.shape[1]
        is_future = torch.ones(length, length, dtype=torch.bool, device=states.device).triu(1)
        position_bias = decoder.block[0].layer[0].SelfAttention.compute_bias(length, length)
        position_bias = position_bias.masked_fill(is_future, _MASKED_LOGIT)
        text_bias = torch.where(conditions.text_mask, 0, _MASKED_LOGIT)[:, None, None]
        is_aligned = token_indices[:, None, :, None] == torch.arange(text_bias.shape[-1], device=states.device)
        alignments = []
        for block in decoder.block:
            states, alignment = _run_decoder_block(block, states, position_bias, conditions.text, text_bias, is_aligned)
            alignments.append(alignment)
        # The first layer has too little context to locate its position in the text.
        return decoder.final_layer_norm(states[:, -token_indices.shape[1] :]), torch.stack(alignments[1:]).mean(dim=0)


def _compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    return (values.float() * mask).sum() / mask.sum().clamp(min=1)


class SegmentEmuru(FlowEmuru[ReferenceLine, ReferenceEncoding]):
    """Generates segments from a reference prefix, a writer embedding and letter exemplars."""

    variant = "segment"
    network: SegmentNetwork

    def __init__(self, config: EmuruConfig) -> None:
        super().__init__(config)
        self.network = SegmentNetwork(config)

    @override
    def compute_losses(self, batch: SegmentBatch) -> dict[str, Tensor]:
        config, network = self.config, self.network
        style = network.writer_encoder.encode_batch(batch)
        columns = self.encode_columns(batch.targets)
        prefixes = self.encode_columns(batch.references[..., :PREFIX_WIDTH]) * style.keeps_style[:, None, None]
        noisy_inputs = [inputs + config.input_noise * torch.randn_like(inputs) for inputs in (prefixes, columns)]

        # Token 0 is the separator. A column aligns with the nearest character, and the last step with the end token.
        steps = torch.arange(columns.shape[1] + 1, device=columns.device)
        distances = (steps[:, None] + 0.5 - batch.centers[:, None]).abs()
        nearest = distances.masked_fill(batch.characters[:, None] == 0, torch.inf).argmin(dim=2)
        column_mask, step_mask = steps < batch.column_counts[:, None], steps <= batch.column_counts[:, None]
        token_indices = 1 + torch.where(column_mask, nearest, batch.characters.count_nonzero(dim=1)[:, None])

        styles = network.from_writer(style.embeddings)
        conditions = network.encode_text(batch.characters, style.keeps_text, styles, style.exemplars)
        states, alignment = network(conditions, *noisy_inputs, token_indices)
        column_states, columns, mask = (
            tensor.flatten(0, 1) for tensor in (states[:, :-1], columns, column_mask[:, :-1])
        )
        squared_errors = (network.regress_columns(column_states) - columns).square().mean(dim=1)
        end_logits = network.t5_to_end(states)[..., 0].float()
        end_errors = functional.binary_cross_entropy_with_logits(end_logits, (~column_mask).float(), reduction="none")
        alignment = _compute_masked_mean(alignment, step_mask & style.keeps_text[:, None])
        return {
            "flow": _compute_masked_mean(network.flow_head.compute_errors(column_states, columns), mask),
            "regression": REGRESSION_WEIGHT * _compute_masked_mean(squared_errors, mask),
            "end": END_WEIGHT * _compute_masked_mean(end_errors, step_mask),
            "alignment": -config.alignment_weight * alignment,
            "writer contrast": _WRITER_CONTRAST_WEIGHT * style.contrast_loss,
        }

    @override
    @torch.inference_mode()
    def encode_references(self, lines: Sequence[ReferenceLine]) -> list[ReferenceEncoding]:
        encode_line = self.network.writer_encoder.encode_line
        return [
            ReferenceEncoding(self._encode_prefix(line.ink_mask, PREFIX_WIDTH), encode_line(line)) for line in lines
        ]

    @override
    def _build_conditions(
        self, requests: Sequence[TextRequest[ReferenceEncoding]], characters: Tensor, keeps_text: Tensor
    ) -> tuple[Conditions, Tensor]:
        network, count = self.network, len(requests)
        branch_count = len(characters) // count
        writers = [request.reference.writer for request in requests]
        rngs, strengths = [request.rng for request in requests], [request.style_strength for request in requests]
        exemplars = network.writer_encoder.sample_exemplars(writers, characters[:count], rngs, strengths)
        exemplars = exemplars.repeat(branch_count, 1, 1) * keeps_text[:, None, None]
        embeddings = torch.stack([writer.embedding for writer in writers] * branch_count)
        prefix_cache = torch.stack([request.reference.prefix_cache for request in requests] * branch_count)
        if self.config.guides_style:
            embeddings[count:] = 0
            empty_prefix = prefix_cache.new_zeros(1, PREFIX_WIDTH // COLUMN_PIXELS, network.column_size)
            prefix_cache[count:] = network.encode_prefixes(empty_prefix)
        styles = network.from_writer(embeddings.to(prefix_cache.dtype))
        return network.encode_text(characters, keeps_text, styles, exemplars), prefix_cache
