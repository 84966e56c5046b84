"""Batched autoregressive decoding with a key-value cache of fixed size.

transformers encodes the text and prefills the reference. Its single steps would copy the whole cache and rebuild every
mask, so the steps are implemented here on its layers. A step never synchronizes, so it can run as a CUDA graph.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from models.device import capture_cuda_graph
from models.emuru.network import Conditions, EmuruNetwork, create_decoder_cache

_STOP_CHECK_INTERVALS = {"cpu": 1, "cuda": 8}  # steps; finding the finished rows synchronizes with the device
_MIN_DROPPED_FRACTION = 0.3  # dropping finished rows copies the cache, so it is deferred until this fraction


class _LayerCache(NamedTuple):
    keys: Tensor  # (batch, heads, positions, head width), like the other fields
    values: Tensor
    text_keys: Tensor
    text_values: Tensor


def _create_attention_bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Map `mask` (batch, positions) to (batch, 1, 1, positions): 0 where true, and minus infinity where false."""
    return torch.zeros_like(mask, dtype=dtype).masked_fill(~mask, -torch.inf)[:, None, None]


class IncrementalDecoder:
    """The decoder's cache for one batch. `state` (batch, width) predicts the next column of each row."""

    def __init__(
        self,
        network: EmuruNetwork,
        conditions: Conditions,
        inputs: Tensor,
        max_steps: int,
        *,
        input_mask: Tensor | None = None,
        prefix_cache: Tensor | None = None,
        use_cuda_graph: bool = False,
    ) -> None:
        """Prefill `inputs` (batch, steps, width) after `prefix_cache`, and allocate `max_steps` more positions."""
        self._network, self._decoder = network, network.T5.decoder
        cache = create_decoder_cache(prefix_cache)
        output = network.run_decoder(conditions, inputs, attention_mask=input_mask, cache=cache)
        self.state: Tensor = output.last_hidden_state[:, -1]
        self._length = output.cache.self_attention_cache.layers[0].keys.shape[2]
        padding = (0, 0, 0, max_steps)
        self._layers = [
            _LayerCache(
                functional.pad(past.keys, padding), functional.pad(past.values, padding), text.keys, text.values
            )
            for past, text in zip(cache.self_attention_cache.layers, cache.cross_attention_cache.layers, strict=True)
        ]
        self._offset = conditions.offset
        mask = conditions.text_mask.new_ones(len(inputs), self._length) if input_mask is None else input_mask
        self._padding_bias = _create_attention_bias(functional.pad(mask, (0, max_steps), value=True), self.state.dtype)
        self._text_bias = _create_attention_bias(conditions.text_mask, self.state.dtype)
        capacity = self._length + max_steps
        position_bias = self._decoder.block[0].layer[0].SelfAttention.compute_bias(capacity, capacity)
        is_future = torch.ones(capacity, capacity, dtype=torch.bool, device=mask.device).triu(1)
        self._position_bias = position_bias.masked_fill(is_future, -torch.inf).contiguous()
        self._positions = torch.arange(capacity, device=mask.device)[:, None]
        self._use_cuda_graph = use_cuda_graph
        self._graph: Callable[[Tensor, Tensor], Tensor] | None = None

    def append(self, columns: Tensor) -> None:
        """Advance `state` by `columns` (batch, column size)."""
        arguments = columns.to(self.state.dtype), self._positions[self._length]
        self._length += 1
        if self._use_cuda_graph:
            self._graph = self._graph or capture_cuda_graph(self.step, *arguments)
            self.state = self._graph(*arguments)
        else:
            self.state = self.step(*arguments, length=self._length)

    def select_rows(self, rows: Tensor) -> None:
        """Reduce the batch to `rows`."""
        self._layers = [_LayerCache(*(tensor.index_select(0, rows) for tensor in layer)) for layer in self._layers]
        self._offset, self.state = self._offset[rows], self.state[rows]
        self._padding_bias, self._text_bias = self._padding_bias[rows], self._text_bias[rows]
        self._graph = None

    def step(self, columns: Tensor, position: Tensor, length: int | None = None) -> Tensor:
        """Return the state after `columns` at `position` (1,).

        Attention covers the first `length` positions, or by default the whole cache, as a CUDA graph requires.
        """

        def split_heads(projected: Tensor) -> Tensor:
            return projected.view(len(projected), self._network.config.heads, 1, -1)

        def attend(attention: Any, normed: Tensor, keys: Tensor, values: Tensor, bias: Tensor) -> Any:
            queries = split_heads(attention.q(normed))
            return attention.o(functional.scaled_dot_product_attention(queries, keys, values, bias, scale=1).flatten(1))

        hidden = self._network.vae_to_t5(columns) + self._offset[:, 0]
        bias = (self._position_bias.index_select(2, position) + self._padding_bias)[..., :length]
        for block, cache in zip(self._decoder.block, self._layers, strict=True):
            self_layer, cross_layer, feed_forward = block.layer
            attention, normed = self_layer.SelfAttention, self_layer.layer_norm(hidden)
            keys = cache.keys.index_copy_(2, position, split_heads(attention.k(normed)))
            values = cache.values.index_copy_(2, position, split_heads(attention.v(normed)))
            hidden = hidden + attend(attention, normed, keys[:, :, :length], values[:, :, :length], bias)
            attention, normed = cross_layer.EncDecAttention, cross_layer.layer_norm(hidden)
            hidden = feed_forward(
                hidden + attend(attention, normed, cache.text_keys, cache.text_values, self._text_bias)
            )
        state: Tensor = self._decoder.final_layer_norm(hidden)
        return state


class StoppingCriterion(Protocol):
    """Decides when each row of a batch ends, without synchronizing with the device."""

    def update(self, step: int, rows: Tensor, states: Tensor, columns: Tensor) -> Tensor:
        """Return, for each of `rows`, its length if it ends at `step`, -1 if it has failed, and otherwise 0."""


def generate_columns(
    decoder: IncrementalDecoder,
    predict_columns: Callable[[Tensor, Tensor], Tensor],
    criterion: StoppingCriterion,
    noise: Tensor,
) -> tuple[Tensor, list[int]]:
    """Return columns shaped like `noise` (batch, max steps, column size), and each row's length, or 0 if it failed.

    `predict_columns` takes states (branches, rows, width) and one step's noise. With guidance, `decoder` holds two
    branches: the batch with its conditions, and then without.
    """
    branch_count = len(decoder.state) // len(noise)
    columns = torch.zeros_like(noise)
    rows = torch.arange(len(noise), device=noise.device)  # those that are still in `decoder`
    lengths = torch.zeros_like(rows)
    for step in range(noise.shape[1]):
        states = decoder.state.view(branch_count, len(rows), -1)
        columns[rows, step] = column = predict_columns(states, noise[rows, step]).float()
        lengths[rows] = torch.where(lengths[rows] == 0, criterion.update(step, rows, states[0], column), lengths[rows])
        if (step + 1) % _STOP_CHECK_INTERVALS[noise.device.type] == 0:
            active = (lengths[rows] == 0).nonzero()[:, 0]
            if not len(active):
                break
            if len(active) <= (1 - _MIN_DROPPED_FRACTION) * len(rows):
                decoder.select_rows(torch.cat([active + branch * len(rows) for branch in range(branch_count)]))
                rows, column = rows[active], column[active]
        if step + 1 < noise.shape[1]:
            decoder.append(column.repeat(branch_count, 1))
    return columns, lengths.clamp(min=0).tolist()
