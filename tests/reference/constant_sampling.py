"""CONSTANT's original sampling procedure, and the fused sampler on the same padded batch."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from handwriting.types import StyleReference
from models.constant.config import ConstantConfig
from models.constant.model import Conditions
from models.constant.paper import PaperConstant, ReferenceEncoding
from models.constant.schedulers import apply_guidance, build_scheduler
from models.device import get_device
from models.generator_model import TextRequest, sample_noise
from models.vae.model import LATENT_ROWS

FAST_STEP_COUNT = 8


def build_random_model(config: ConstantConfig) -> PaperConstant:
    """Return an untrained model whose output depends on all of its inputs."""
    torch.manual_seed(0)
    model = PaperConstant(config)
    model.network.unet.conv_out.reset_parameters()  # it starts at zero, which would make any two samplers agree
    # Without batch statistics, the style tokens would be so large that rounding errors dominated the output.
    torch.optim.swa_utils.update_bn([torch.rand(4, 1, 64, config.style_width)], model.network.style_extractor)
    return model.eval()


def build_requests(
    model: PaperConstant, words: Sequence[str], style: StyleReference, encoding_count: int = 1
) -> list[TextRequest[ReferenceEncoding]]:
    """Return a request for each of `words`, after encoding `style` `encoding_count` times."""
    encodings = model.encode_references([style] * encoding_count)
    return [
        TextRequest(word, encodings[row % encoding_count], np.random.default_rng(row)) for row, word in enumerate(words)
    ]


def _build_inputs(model: PaperConstant, requests: list[TextRequest[ReferenceEncoding]]) -> tuple[Conditions, Tensor]:
    conditions = model.build_padded_conditions(requests)
    shape = model.config.vae.channels, LATENT_ROWS, conditions.layout_map.shape[-1]
    return conditions, sample_noise(requests, shape, get_device(model))


def sample_baseline(model: PaperConstant, words: Sequence[str], style: StyleReference) -> Tensor:
    """Return latents from two UNet calls per step, each with unfused attention and without cached keys and values."""
    conditions, noise = _build_inputs(model, build_requests(model, words, style, encoding_count=len(words)))

    def predict(noisy: Tensor, timesteps: Tensor) -> Tensor:
        conditional, unconditional = (
            model.network(conditions.apply_dropout(keep_mask, keep_mask), noisy, timesteps)
            for keep_mask in (noise.new_ones(len(noise)), noise.new_zeros(len(noise)))
        )
        return apply_guidance(conditional, unconditional, model.config.guidance, model.config.guidance_rescale)

    with sdpa_kernel(SDPBackend.MATH):
        return build_scheduler(model.config).sample(predict, noise)


def sample_fused(model: PaperConstant, words: Sequence[str], style: StyleReference) -> Tensor:
    """Return the latents of `sample_baseline` from the model's own sampler."""
    conditions, noise = _build_inputs(model, build_requests(model, words, style))
    return model.sample_latents(conditions, noise, build_scheduler(model.config))
