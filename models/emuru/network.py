"""Emuru's T5 with its input and output layers. Parameter names follow the original release.

A column is one vertical slice of the VAE's latents, flattened to (channels * LATENT_ROWS,).
"""

from typing import Any, NamedTuple, override

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import DynamicCache, EncoderDecoderCache, T5Config, T5Model
from transformers.models.t5.modeling_t5 import T5Attention

from models.device import compile_in_training
from models.emuru.config import EmuruConfig
from models.flow_matching import integrate_euler, sample_path
from models.tokenizer import Tokenizer
from models.vae.model import LATENT_ROWS

END_CHARACTER = "\n"
_SEPARATOR_CHARACTER = "\t"
_POSITION_EMBEDDING_COUNT = 32
_TIME_FREQUENCIES = 4
_FLOW_SHIFT = 1.5  # favors noisy timesteps, which determine the shape of the stroke
_FLOW_SAMPLES_PER_COLUMN = 2  # each decoder state is reused at several noise levels


class Conditions(NamedTuple):
    """What the decoder is conditioned on."""

    text: Tensor  # (batch, tokens, width)
    text_mask: Tensor  # (batch, tokens)
    offset: Tensor  # (batch, 1, width), added to every decoder input of the target


class EmuruNetwork(nn.Module):
    """The layers that all variants have."""

    def __init__(self, config: EmuruConfig, position_count: int = 0, attention: str | None = None) -> None:
        super().__init__()
        self.config = config
        self.tokenizer = Tokenizer(config.tokens, config.alphabet + _SEPARATOR_CHARACTER + END_CHARACTER)
        self.vocabulary = [*self.tokenizer.vocabulary, *(f"position {index}" for index in range(position_count))]
        self.column_size = config.vae.channels * LATENT_ROWS
        t5_config = T5Config(
            vocab_size=len(self.vocabulary),
            d_model=config.width,
            d_ff=config.feed_forward,
            d_kv=config.head_width,
            num_heads=config.heads,
            num_layers=config.encoder_layers,
            num_decoder_layers=config.decoder_layers,
            dropout_rate=config.dropout,
            attn_implementation=attention,
        )
        self.T5 = T5Model(t5_config)
        self.sos = nn.Embedding(1, config.width)
        self.vae_to_t5 = nn.Linear(self.column_size, config.width)
        self.t5_to_vae = nn.Linear(config.width, self.column_size, bias=False)

    def embed_columns(self, columns: Tensor) -> Tensor:
        """Return decoder inputs (batch, 1 + steps, width): the start embedding, and then the projected `columns`."""
        projected = self.vae_to_t5(columns.to(self.sos.weight.dtype))
        return torch.cat([self.sos.weight.expand(len(columns), 1, -1), projected], dim=1)

    def run_decoder(self, conditions: Conditions, inputs: Tensor, **options: Any) -> Any:
        """Return transformers' decoder output for `inputs` (batch, steps, width). `options` are passed to it."""
        return self.T5.decoder(
            inputs_embeds=inputs + conditions.offset,
            encoder_hidden_states=conditions.text,
            encoder_attention_mask=conditions.text_mask,
            use_cache="cache" in options,
            **options,
        )

    def regress_columns(self, states: Tensor) -> Tensor:
        """Map decoder `states` (..., width) to columns (..., column size)."""
        # T5 with tied embeddings applies this scale, and the original weights expect it.
        columns: Tensor = self.t5_to_vae(states * self.config.width**-0.5)
        return columns


def create_decoder_cache(prefix_cache: Tensor | None = None) -> Any:
    """Return a transformers cache that is empty, or starts with `prefix_cache` from `FlowNetwork.encode_prefixes`."""
    cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
    for index, layer in enumerate(() if prefix_cache is None else prefix_cache.unbind(1)):
        cache.self_attention_cache.update(*layer.unbind(1), index)
    return cache


class FlowHead(nn.Module):
    """Samples a column given a decoder state. Regression would average the possible strokes into a blur."""

    def __init__(self, state_width: int, column_size: int, width: int) -> None:
        super().__init__()
        self.from_state = nn.Linear(state_width, width)
        self.from_point = nn.Linear(column_size + 2 * _TIME_FREQUENCIES, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width))
            for _ in range(3)
        )
        self.to_velocity = nn.Linear(width, column_size)
        self.point_gain = nn.Linear(width, column_size)

    @override
    def forward(self, conditions: Tensor, points: Tensor, times: Tensor) -> Tensor:
        """Return the velocity at `points` (batch, column size) and `times` (batch,), given projected decoder states."""
        angles = times[:, None] * (2 ** torch.arange(_TIME_FREQUENCIES, device=times.device) * (torch.pi / 2))
        inputs = torch.cat([points, angles.sin(), angles.cos()], dim=1)
        hidden = conditions + self.from_point(inputs.to(conditions.dtype))
        for block in self.blocks:
            hidden = hidden + block(hidden)
        # Canceling noise requires a time-dependent multiple of the point, which an MLP learns slowly.
        velocity: Tensor = self.to_velocity(hidden) + self.point_gain(hidden) * points
        return velocity

    @compile_in_training
    def compute_errors(self, states: Tensor, columns: Tensor) -> Tensor:
        """Return the squared velocity error (count,) for `states` (count, state_width) and `columns` (count, size)."""
        times, points, velocity = sample_path(columns.repeat(_FLOW_SAMPLES_PER_COLUMN, 1), _FLOW_SHIFT)
        predicted = self.forward(self.from_state(states).repeat(_FLOW_SAMPLES_PER_COLUMN, 1), points, times)
        return (predicted.float() - velocity).square().mean(dim=1).view(_FLOW_SAMPLES_PER_COLUMN, -1).mean(dim=0)

    def sample(self, states: Tensor, noise: Tensor, steps: int, guidance: float) -> Tensor:
        """Return columns for `states` (branches, batch, state_width). A second branch is the unconditional one."""
        conditions = self.from_state(states)

        def predict_velocity(points: Tensor, times: Tensor) -> Tensor:
            branches = self.forward(conditions, points, times)
            return torch.lerp(branches[-1], branches[0], guidance)

        return integrate_euler(predict_velocity, noise, steps)


def _initialize_local_attention(attention: Any, *, bidirectional: bool) -> None:
    """Bias each head toward nearby positions. Learning that from a flat bias table takes thousands of steps."""
    table = attention.relative_attention_bias.weight  # (buckets, heads)
    offsets = torch.tensor(sorted(range(-128, 129 if bidirectional else 1), key=abs, reverse=True))
    buckets = T5Attention._relative_position_bucket(offsets, bidirectional)
    for head in range(table.shape[1]):
        center = (-1, 1, 0, 0)[head % 4] if bidirectional else 0
        for bucket, offset in zip(buckets.tolist(), offsets.tolist(), strict=True):
            table.data[bucket, head] = -min(8, abs(offset - center) * 1.5 / (1 + head) ** 2)


class FlowNetwork(EmuruNetwork):
    """Adds what a small model needs: a flow head, an end-of-text head, and a reference prefix that needs no text."""

    character_tokens: Tensor  # (characters + 3, ids per token): padding, the alphabet, the separator and the end

    def __init__(self, config: EmuruConfig) -> None:
        super().__init__(config, _POSITION_EMBEDDING_COUNT, attention="eager")  # only this returns attention weights
        self.in_target = nn.Embedding(2, config.width)  # marks a decoder input as prefix (0) or target (1)
        self.in_target.weight.data *= 0.3
        self.t5_to_end = nn.Linear(config.width, 1)
        self.flow_head = FlowHead(config.width, self.column_size, config.flow_width)
        self.register_buffer("character_tokens", self.tokenizer.build_character_table(), persistent=False)
        _initialize_local_attention(self.T5.encoder.block[0].layer[0].SelfAttention, bidirectional=True)
        _initialize_local_attention(self.T5.decoder.block[0].layer[0].SelfAttention, bidirectional=False)

    def encode_text(
        self, characters: Tensor, keeps_text: Tensor, styles: Tensor, exemplars: Tensor | None = None
    ) -> Conditions:
        """Encode `characters` (batch, length) between a separator and an end token.

        Where `keeps_text` (batch,) is false, the encoder receives only their count. `styles` (batch, 2 * width) are
        added to the encoder and decoder inputs, and `exemplars` (batch, length, width) to the characters.
        """
        separator_index = len(self.config.alphabet) + 1
        counts = characters.count_nonzero(dim=1)[:, None]
        positions = torch.arange(characters.shape[1] + 2, device=characters.device)
        indices = functional.pad(
            torch.where(keeps_text[:, None], characters, separator_index), (1, 1), value=separator_index
        )
        indices = torch.where(positions > counts, separator_index + 1, indices)
        tokens = functional.embedding(indices, self.T5.shared(self.character_tokens).sum(dim=1))
        # Absolute positions let the model distinguish repeated characters, such as the zeros of "5000".
        position_ids = self.tokenizer.vocabulary_size + positions.clamp(max=_POSITION_EMBEDDING_COUNT - 1)
        tokens = tokens + self.T5.shared.weight[position_ids]
        if exemplars is not None:
            tokens = tokens + functional.pad(exemplars, (0, 0, 1, 1))
        encoder_offset, decoder_offset = styles[:, None].chunk(2, dim=2)
        mask = positions <= counts + 1
        text = self.T5.encoder(inputs_embeds=tokens + encoder_offset, attention_mask=mask).last_hidden_state
        return Conditions(text, mask, decoder_offset + self.in_target.weight[1])

    def encode_prefixes(self, columns: Tensor) -> Tensor:
        """Return the keys and values (batch, layers, 2, heads, 1 + steps, head width) of reference `columns`."""
        inputs = self.embed_columns(columns) + self.in_target.weight[0]
        cache = self.T5.decoder(inputs_embeds=inputs, cache=DynamicCache(), use_cache=True).cache
        tensors = [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]
        return torch.stack(tensors, dim=1).view(len(columns), len(cache.layers), 2, *tensors[0].shape[1:])
