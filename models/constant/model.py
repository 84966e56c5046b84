"""The network and the sampling procedure that CONSTANT's variants share."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple, Self, override

import torch
from torch import Tensor, nn

from handwriting.types import InkMask
from models.batching import convert_to_ink_mask
from models.constant.config import PRESETS, ConstantConfig
from models.constant.encoders import ContentEncoder, StyleEncoder
from models.constant.schedulers import Scheduler, apply_guidance, build_scheduler
from models.constant.unet import CrossAttentionContext, build_unet
from models.contrastive import PatchContrast
from models.device import get_device, has_fast_bfloat16
from models.generator_model import GeneratorModel, TextRequest, sample_noise
from models.tokenizer import Tokenizer
from models.vae.model import COLUMN_PIXELS, LATENT_ROWS

CODEBOOK_WEIGHT = 0.1


class Conditions(NamedTuple):
    """What the UNet is conditioned on."""

    style: CrossAttentionContext
    text: CrossAttentionContext
    style_vector: Tensor  # (batch, width); the paper's UNet ignores it
    layout_map: Tensor  # (batch, channels, rows, columns); the paper's has no channels

    def apply_dropout(self, keeps_style: Tensor, keeps_text: Tensor) -> Conditions:
        """Zero the style and the text of the rows whose flags (batch,) are false."""
        return Conditions(
            CrossAttentionContext(self.style.features * keeps_style[:, None, None]),
            CrossAttentionContext(self.text.features * keeps_text[:, None, None], self.text.mask),
            self.style_vector * keeps_style[:, None],
            self.layout_map * keeps_text[:, None, None, None],
        )

    def append_unconditional_branch(self, *, drops_style: bool) -> Conditions:
        """Return conditions for a batch that has every row twice: with its conditions, and then without."""
        return Conditions(
            self.style if drops_style else CrossAttentionContext(self.style.features.repeat(2, 1, 1)),
            self.text,
            torch.cat([self.style_vector, torch.zeros_like(self.style_vector) if drops_style else self.style_vector]),
            torch.cat([self.layout_map, torch.zeros_like(self.layout_map)]),
        )


class Bucket(NamedTuple):
    """Requests that are sampled together, at one width."""

    rows: list[int]  # indices of the requests
    conditions: Conditions
    column_counts: list[int]  # the width that each result is cropped to


class ConstantNetwork(nn.Module):
    """The paper's trainable modules: two encoders, the UNet, and the projections of the patch loss."""

    def __init__(self, config: ConstantConfig) -> None:
        super().__init__()
        self.config = config
        self.tokenizer = Tokenizer(config.tokens, config.alphabet)
        self.style_extractor = StyleEncoder(config)
        self.text_encoder = ContentEncoder(self.tokenizer.vocabulary_size, config.context_width, config.content_layers)
        self.unet = build_unet(config)
        self.patch_contrast = PatchContrast(config.vae.channels, config.patch_width)

    def encode_text(self, ids: Tensor, mask: Tensor, offsets: Tensor | None = None) -> CrossAttentionContext:
        """Encode `ids` (batch, length, ids per token), and add any `offsets` (batch, length, width)."""
        attention_mask = mask if self.config.masks_padding else None
        features = self.text_encoder(ids, attention_mask)
        return CrossAttentionContext(features if offsets is None else features + offsets, attention_mask)

    @override
    def forward(self, conditions: Conditions, noisy: Tensor, timesteps: Tensor) -> Tensor:
        """Predict the noise or velocity of the latents `noisy` (batch, channels, rows, columns) at `timesteps`."""
        inputs = torch.cat([noisy.to(conditions.layout_map.dtype), conditions.layout_map], dim=1)
        contexts = conditions.style, conditions.text
        prediction: Tensor = self.unet(inputs, timesteps, contexts, class_labels=conditions.style_vector).sample
        return prediction.float()


class Constant[Style, Encoding](GeneratorModel[ConstantConfig, Style, Encoding]):
    """Latent diffusion or flow matching, conditioned on a text and a style reference."""

    model_type = "constant"
    config_type = ConstantConfig
    presets = PRESETS
    network: ConstantNetwork

    def __init__(self, config: ConstantConfig) -> None:
        super().__init__(config)
        self.training_scheduler = build_scheduler(config)
        self.uses_bfloat16 = False

    @property
    @override
    def vocabulary(self) -> list[str]:
        return self.network.tokenizer.vocabulary

    @override
    def prepare_for_inference(self, device: torch.device) -> Self:
        self.uses_bfloat16 = device.type == "cuda" and has_fast_bfloat16(device)
        return self.to(device)

    @override
    def pop_metrics(self) -> dict[str, float]:
        codebook = self.network.style_extractor.codebook
        return codebook.pop_usage_metrics() if codebook else {}

    @abstractmethod
    def build_buckets(self, requests: Sequence[TextRequest[Encoding]]) -> Iterator[Bucket]:
        """Group `requests` by width, and yield each group with its conditions."""

    def _predict_with_guidance(self, conditions: Conditions, noisy: Tensor, timesteps: Tensor) -> Tensor:
        conditional, unconditional = self.network(conditions, noisy.repeat(2, 1, 1, 1), timesteps.repeat(2)).chunk(2)
        return apply_guidance(conditional, unconditional, self.config.guidance, self.config.guidance_rescale)

    def sample_latents(self, conditions: Conditions, noise: Tensor, scheduler: Scheduler) -> Tensor:
        """Return clean latents shaped like `noise`."""
        config = self.config
        if config.guidance == 1:
            return scheduler.sample(partial(self.network, conditions), config.temperature * noise)
        conditions = conditions.append_unconditional_branch(drops_style=config.guides_style)
        return scheduler.sample(partial(self._predict_with_guidance, conditions), config.temperature * noise)

    @override
    @torch.inference_mode()
    def generate(self, requests: Sequence[TextRequest[Encoding]], steps: int | None = None) -> list[InkMask | None]:
        device, scheduler = get_device(self), build_scheduler(self.config, steps)
        ink_masks: list[InkMask | None] = [None] * len(requests)
        for rows, conditions, column_counts in self.build_buckets(requests):
            shape = self.config.vae.channels, LATENT_ROWS, conditions.layout_map.shape[-1]
            noise = sample_noise([requests[row] for row in rows], shape, device)
            with torch.autocast(device.type, torch.bfloat16, enabled=self.uses_bfloat16):
                decoded = convert_to_ink_mask(self.vae.decode(self.sample_latents(conditions, noise, scheduler))[:, 0])
            for row, ink_mask, column_count in zip(rows, decoded, column_counts, strict=True):
                ink_masks[row] = ink_mask[:, : column_count * COLUMN_PIXELS]
        return ink_masks
