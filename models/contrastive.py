"""The two contrastive losses of the CONSTANT paper. The writer encoder also uses the style loss."""

from typing import override

import torch
from torch import Tensor, nn
from torch.nn import functional

_PATCH_SIZES_AND_STRIDES = ((2, 1), (4, 2), (8, 4))
_MAX_PATCHES = 256
_PATCH_TEMPERATURE = 0.07


def _compute_info_nce(similarities: Tensor) -> Tensor:
    """Return the cross-entropy of `similarities` (..., n, n), whose diagonal holds the positive pairs."""
    return -similarities.float().log_softmax(dim=-1).diagonal(dim1=-2, dim2=-1).mean()


def compute_style_contrast(first: Tensor, second: Tensor, writers: Tensor, temperature: float = 1) -> Tensor:
    """Return the InfoNCE loss of paired embeddings (batch, width). Rows with equal `writers` are not negatives."""
    first, second = functional.normalize(first, dim=1), functional.normalize(second, dim=1)
    same_writer = (writers[:, None] == writers) & ~torch.eye(len(writers), dtype=torch.bool, device=writers.device)
    similarities = torch.stack([first.detach() @ second.T, second.detach() @ first.T]) / temperature
    return _compute_info_nce(similarities.masked_fill(same_writer, -torch.inf))


class PatchContrast(nn.Module):
    """An InfoNCE loss that pairs each patch of the predicted latents with the target patch at the same position."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.mlps = nn.ModuleList(
            nn.Sequential(nn.Linear(channels * size**2, width), nn.ReLU(), nn.Linear(width, width))
            for size, _ in _PATCH_SIZES_AND_STRIDES
        )
        for name, parameter in self.named_parameters():
            nn.init.normal_(parameter, std=0.02) if name.endswith("weight") else nn.init.zeros_(parameter)

    @override
    def forward(self, target: Tensor, prediction: Tensor) -> Tensor:
        total = target.new_zeros(())
        for (size, stride), mlp in zip(_PATCH_SIZES_AND_STRIDES, self.mlps, strict=True):
            if size > target.shape[-1]:
                continue
            # (2 * batch, positions, values)
            patches = functional.unfold(torch.cat([target, prediction]), size, stride=stride).mT
            selected = patches[:, torch.randperm(patches.shape[1])[:_MAX_PATCHES]]
            embeddings = functional.normalize(mlp(selected), dim=2).chunk(2)
            for queries, keys in (embeddings, embeddings[::-1]):
                total = total + _compute_info_nce(queries @ keys.detach().mT / _PATCH_TEMPERATURE)
        return total / 9
