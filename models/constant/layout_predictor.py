"""Predicts where each character goes, and renders a feature map of that layout as an extra input of the UNet.

A small UNet that is given the positions only has to learn the shapes. A layout is (batch, length, 3), in latent
columns: the gap before each character, its width, and the margin after the last character.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from models.vae.model import LATENT_ROWS

MAX_CHARACTER_COLUMNS = 8
LAYOUT_NOISE = 0.06  # the relative standard deviation of a sampled layout
_PATCH_COLUMNS = 5


def compute_target_layout(centers: Tensor, mask: Tensor, column_counts: Tensor) -> Tensor:
    """Return the layout of characters at `centers` (batch, length), in images that are `column_counts` wide.

    A character extends halfway to its neighbors, and the first and last extend one column outward.
    """
    has_next = functional.pad(mask[:, 1:], (0, 1))
    rights = torch.where(has_next, (centers + centers.roll(-1, 1)) / 2, centers + 1)
    lefts = torch.cat([centers[:, :1] - 1, rights[:, :-1]], dim=1)
    margins = column_counts[:, None] - rights.gather(1, mask.sum(dim=1, keepdim=True) - 1)
    gaps = functional.pad(lefts[:, :1], (0, lefts.shape[1] - 1))
    return torch.stack([gaps, rights - lefts, margins.expand_as(lefts)], dim=2) * mask[..., None]


def compute_layout_widths(layout: Tensor, mask: Tensor) -> Tensor:
    """Return the total width (batch,) of each row of `layout`."""
    last = layout[torch.arange(len(layout)), mask.sum(dim=1) - 1]
    return (layout[..., :2].sum(dim=2) * mask).sum(dim=1) + last[:, 2]


class LayoutPredictor(nn.Module):
    """Predicts each letter's position, and renders a feature map of that layout as extra input to the UNet.

    Its inputs are content tokens `text` (batch, length, width), their `mask`, and `style` (batch, width).
    """

    def __init__(self, width: int, channels: int) -> None:
        super().__init__()
        # The attribute names are stored in checkpoints.
        self.neighbours = nn.Conv1d(width, width, 3, padding=1)
        self.plan_layers = nn.Sequential(
            nn.LayerNorm(2 * width), nn.Linear(2 * width, 128), nn.SiLU(), nn.Linear(128, 3)
        )
        self.sketch_layers = nn.Sequential(
            nn.Linear(2 * width + 4, 256),
            nn.SiLU(),
            nn.Linear(256, 256),
            nn.SiLU(),
            nn.Linear(256, _PATCH_COLUMNS * channels * LATENT_ROWS),
        )

    def predict_layout(self, text: Tensor, mask: Tensor, style: Tensor) -> Tensor:
        """Return the most likely layout."""
        features = text + self.neighbours((text * mask[..., None]).mT).mT
        layout: Tensor = self.plan_layers(torch.cat([features, style[:, None].expand_as(text)], dim=2))
        return layout.float()

    def render_layout_map(self, text: Tensor, mask: Tensor, style: Tensor, layout: Tensor, column_count: int) -> Tensor:
        """Return (batch, channels, rows, column_count): a learned patch for each character, at its position."""
        centers = layout[..., :2].sum(dim=2).cumsum(dim=1) - layout[..., 1] / 2  # (batch, length)
        phase = 2 * torch.pi * centers  # encodes the offset within a column
        geometry = torch.stack([layout[..., 0], layout[..., 1], phase.sin(), phase.cos()], dim=2)
        patches = self.sketch_layers(torch.cat([text, style[:, None].expand_as(text), geometry], dim=2))
        positions = centers[..., None] + torch.arange(_PATCH_COLUMNS, device=text.device) - _PATCH_COLUMNS // 2
        distances = positions[..., None] - (torch.arange(column_count, device=text.device) + 0.5)
        weights = (1 - distances.abs()).clamp(min=0) * mask[..., None, None]  # (batch, length, patch columns, columns)
        layout_map = torch.einsum("blsc,blsf->bfc", weights, patches.unflatten(2, (_PATCH_COLUMNS, -1)))
        return layout_map.reshape(len(text), -1, LATENT_ROWS, column_count)
