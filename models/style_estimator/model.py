"""A small CNN that regresses, from one line, the style parameters with which the pen would write similarly."""

from collections.abc import Sequence
from typing import NamedTuple, override

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from handwriting.image.ops import scale_to_extent
from handwriting.style.parameters import (
    PARAMETER_RANGES,
    StyleParameters,
    clip_style_parameters,
    decode_style_parameters,
    encode_style_parameters,
)
from handwriting.types import InkMask
from handwriting.utils.config import BaseConfig
from models.base import Model
from models.batching import stack_ink
from models.device import get_device
from models.recognizer.convolutional import build_conv_block

_VERTICAL_EXTENT_PIXELS = 24  # the height that contains the central 80% of the ink
_MEDIAN_ROW = 35
_RELIABLE_WIDTH_PIXELS = 300  # about five words; estimates from narrower lines are shrunk toward the mean


class StyleEstimatorConfig(BaseConfig):
    """The outputs of the estimator."""

    habits: tuple[str, ...] = tuple(PARAMETER_RANGES)  # the names of the style parameters
    emphasis: float = 1.35  # scales the estimates, because regression shrinks them toward the middle of their range


class EstimatedStyle(NamedTuple):
    """The style input of a word model: a deskewed line and its estimated parameters."""

    ink_mask: InkMask
    parameters: StyleParameters


class StyleBatch(NamedTuple):
    """A training batch of the estimator."""

    images: Tensor  # (batch, 1, 64, width)
    targets: Tensor  # (batch, parameters)


def scale_for_estimator(ink_mask: InkMask) -> InkMask:
    """Scale a line to the estimator's canvas, which has more rows for descenders than the canonical one."""
    return scale_to_extent(ink_mask, _VERTICAL_EXTENT_PIXELS, _MEDIAN_ROW)


def stack_style_parameters(styles: Sequence[StyleParameters], names: Sequence[str]) -> Tensor:
    """Return the input (batch, len(names)) of a word model: `styles` clipped to the pen's ranges and normalized."""
    vectors = [encode_style_parameters(clip_style_parameters(style), names) for style in styles]
    return torch.from_numpy(np.array(vectors))


class StyleEstimator(Model[StyleEstimatorConfig]):
    """Convolutions, a mean over the width, and an MLP."""

    model_type = "gauge"
    config_type = StyleEstimatorConfig

    def __init__(self, config: StyleEstimatorConfig) -> None:
        super().__init__(config)
        self.convolutions = nn.Sequential(
            build_conv_block(1, 24, 7, stride=3, padding=3),
            build_conv_block(24, 48, stride=2),
            build_conv_block(48, 64, stride=2),
            build_conv_block(64, 96, stride=(2, 1)),
        ).to(memory_format=torch.channels_last)
        self.regress = nn.Sequential(nn.Linear(3 * 96, 192), nn.SiLU(), nn.Linear(192, len(config.habits)))

    @override
    def forward(self, images: Tensor) -> Tensor:
        """Map `images` (batch, 1, 64, width) to normalized parameters (batch, parameters)."""
        vectors: Tensor = self.regress(self.convolutions(images).mean(dim=3).flatten(1))
        return vectors

    def collate(self, examples: Sequence[tuple[InkMask, StyleParameters]]) -> StyleBatch:
        """Stack lines of equal width from `scale_for_estimator` and their true parameters."""
        targets = np.array([encode_style_parameters(parameters, self.config.habits) for _, parameters in examples])
        return StyleBatch(stack_ink([ink_mask for ink_mask, _ in examples], 1), torch.from_numpy(targets))

    @override
    def compute_losses(self, batch: StyleBatch) -> dict[str, Tensor]:
        return {"habits": functional.mse_loss(self(batch.images).float(), batch.targets)}

    @torch.inference_mode()
    def estimate(self, ink_mask: InkMask) -> StyleParameters:
        """Return the style parameters of a deskewed line."""
        images = stack_ink([scale_for_estimator(ink_mask)], 1, get_device(self))
        vector = self(images)[0].float().cpu().numpy()
        reliability = min(1, images.shape[-1] / _RELIABLE_WIDTH_PIXELS) ** 0.5
        return decode_style_parameters(vector * reliability * self.config.emphasis, self.config.habits)
