"""The base classes of Emuru's variants."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Self, override

import torch
from torch import Tensor

from handwriting.image.ops import repeat_to_width, select_densest_window
from handwriting.types import InkMask
from models.batching import build_length_mask, convert_to_ink_mask, stack_ink
from models.device import get_device, has_fast_bfloat16
from models.emuru.config import PRESETS, EmuruConfig
from models.emuru.decoding import IncrementalDecoder, generate_columns
from models.emuru.network import Conditions, EmuruNetwork, FlowNetwork
from models.generator_model import SEGMENT_WIDTH, GeneratorModel, TextRequest, encode_texts, sample_noise
from models.vae.model import COLUMN_PIXELS, LATENT_ROWS

# The flow head generates the columns, so regression is only an auxiliary loss.
REGRESSION_WEIGHT = 0.25
END_WEIGHT = 0.3
_MAX_STEPS = SEGMENT_WIDTH // COLUMN_PIXELS + 1
_VAE_BATCH_SIZES = {"cpu": 12, "cuda": 128}  # a larger batch would not fit the CPU's cache


def convert_to_columns(latents: Tensor) -> Tensor:
    """Map `latents` (batch, channels, rows, steps) to columns (batch, steps, channels * rows)."""
    return latents.flatten(1, 2).mT


class Emuru[Style, Encoding](GeneratorModel[EmuruConfig, Style, Encoding]):
    """A T5 that continues the latent columns of a style reference."""

    model_type = "emuru"
    config_type = EmuruConfig
    presets = PRESETS
    network: EmuruNetwork

    @property
    @override
    def vocabulary(self) -> list[str]:
        return self.network.vocabulary

    @override
    def prepare_for_inference(self, device: torch.device) -> Self:
        self.to(device)
        if device.type == "cuda" and has_fast_bfloat16(device):
            for module in self.network.children():  # the buffers of the stopping criterion stay in float32
                module.to(torch.bfloat16)
        return self

    def decode_columns(self, columns: Tensor) -> Tensor:
        """Map `columns` (batch, steps, column size) to ink coverage (batch, 64, steps * COLUMN_PIXELS)."""
        return self.vae.decode(columns.mT.reshape(len(columns), -1, LATENT_ROWS, columns.shape[1]))[:, 0]


class _EndHeadCriterion:
    """Stops a row once the cumulative probability that its text has ended exceeds one half."""

    def __init__(self, head: torch.nn.Module, row_count: int) -> None:
        self._head = head
        self._survival = torch.ones(row_count, device=get_device(head))

    def update(self, step: int, rows: Tensor, states: Tensor, columns: Tensor) -> Tensor:
        self._survival[rows] *= torch.sigmoid(-self._head(states)[:, 0].float())
        return torch.where(self._survival[rows] < 0.5, step or -1, 0)


class FlowEmuru[Style, Encoding](Emuru[Style, Encoding]):
    """The generation procedure of the variants that have a `FlowNetwork` and a compact VAE."""

    network: FlowNetwork

    @torch.no_grad()
    def encode_columns(self, images: Tensor) -> Tensor:
        """Map `images` (batch, 1, 64, width) to columns (batch, width / COLUMN_PIXELS, column size)."""
        return convert_to_columns(self.vae.encode(images))

    def _encode_prefix(self, ink_mask: InkMask, width: int) -> Tensor:
        """Return the decoder's keys and values for `width` pixels of the reference `ink_mask`."""
        window = repeat_to_width(select_densest_window(ink_mask), width)
        return self.network.encode_prefixes(self.encode_columns(stack_ink([window], 1, get_device(self))))[0]

    @abstractmethod
    def _build_conditions(
        self, requests: Sequence[TextRequest[Encoding]], characters: Tensor, keeps_text: Tensor
    ) -> tuple[Conditions, Tensor]:
        """Return the conditions and prefix cache for each row of `characters`: the requests, once per branch."""

    def start_decoding(self, requests: Sequence[TextRequest[Encoding]], max_steps: int) -> IncrementalDecoder:
        """Return a decoder for `requests`. With guidance, it holds each one with its conditions and then without."""
        branch_count = 1 if self.config.guidance == 1 else 2
        texts = [request.text for request in requests] * branch_count
        characters = encode_texts(texts, self.config.alphabet, get_device(self))
        keeps_text = torch.arange(len(texts), device=characters.device) < len(requests)
        conditions, prefix_cache = self._build_conditions(requests, characters, keeps_text)
        inputs = self.network.sos.weight.expand(len(texts), 1, -1)
        # These sequences are too short to amortize the capture of a CUDA graph.
        return IncrementalDecoder(self.network, conditions, inputs, max_steps, prefix_cache=prefix_cache)

    def _sample_columns(self, states: Tensor, noise: Tensor) -> Tensor:
        config = self.config
        return self.network.flow_head.sample(states, config.temperature * noise, config.flow_steps, config.guidance)

    @override
    @torch.inference_mode()
    def generate(self, requests: Sequence[TextRequest[Encoding]], steps: int | None = None) -> list[InkMask | None]:
        decoder = self.start_decoding(requests, _MAX_STEPS)
        criterion = _EndHeadCriterion(self.network.t5_to_end, len(requests))
        noise = sample_noise(requests, (_MAX_STEPS, self.network.column_size), get_device(self))
        columns, lengths = generate_columns(decoder, self._sample_columns, criterion, noise)
        ink_masks: list[InkMask | None] = [None] * len(requests)
        finished_rows = sorted((row for row, length in enumerate(lengths) if length), key=lengths.__getitem__)
        batch_size = _VAE_BATCH_SIZES[columns.device.type]
        for start in range(0, len(finished_rows), batch_size):
            rows = finished_rows[start : start + batch_size]
            mask = build_length_mask([lengths[row] for row in rows], lengths[rows[-1]]).to(columns.device)
            decoded = convert_to_ink_mask(self.decode_columns(columns[rows, : mask.shape[1]] * mask[..., None]))
            for row, ink_mask in zip(rows, decoded, strict=True):
                ink_masks[row] = ink_mask[:, : lengths[row] * COLUMN_PIXELS]
        return ink_masks
