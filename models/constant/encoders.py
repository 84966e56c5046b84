"""CONSTANT's content encoder and style encoder. Parameter names and irregularities follow the original release."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple, override

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from handwriting.image.ops import HEIGHT, fill_height, repeat_to_width, resize
from handwriting.types import InkMask
from models.batching import stack_ink
from models.constant.config import ConstantConfig

_POOL_HEAD_COUNT = 4
_REFERENCE_WIDTH_MULTIPLE = 32  # the paper stretches a reference to a multiple of this


def _compute_position_encoding(length: int, width: int, device: torch.device) -> Tensor:
    # Unlike in the standard sinusoidal encoding, each odd channel has its own frequency.
    channels = torch.arange(width, device=device)
    angles = torch.arange(length, device=device)[:, None] / 10000 ** (channels / width)
    return torch.where(channels % 2 == 0, angles.sin(), angles.cos())


class _ContentBlock(nn.Module):
    """One unscaled attention head without an output projection, followed by an MLP."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attn = nn.ModuleDict({f"linear_{role}": nn.Linear(width, width) for role in ("query", "key", "value")})
        self.mlp = nn.Sequential(
            OrderedDict(
                fc1=nn.Linear(width, 4 * width), act=nn.GELU(), drop=nn.Dropout(0.1), fc2=nn.Linear(4 * width, width)
            )
        )

    @override
    def forward(self, tokens: Tensor, mask: Tensor | None) -> Tensor:
        normed = self.norm1(tokens)
        query, key, value = (linear(normed) for linear in self.attn.values())
        mask = None if mask is None else mask[:, None]
        tokens = tokens + functional.scaled_dot_product_attention(query, key, value, mask, scale=1)
        return tokens + self.mlp(self.norm2(tokens))  # type: ignore[no-any-return]


class ContentEncoder(nn.Module):
    """A transformer over the characters of the target text."""

    def __init__(self, vocabulary_size: int, width: int, layer_count: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary_size, width)
        self.enc_block = nn.ModuleList(_ContentBlock(width) for _ in range(layer_count))

    @override
    def forward(self, ids: Tensor, mask: Tensor | None) -> Tensor:
        """Map `ids` (batch, length, ids per token) to (batch, length, width)."""
        tokens: Tensor = self.embedding(ids).sum(dim=2)
        tokens = tokens + _compute_position_encoding(ids.shape[1], self.embedding.embedding_dim, ids.device)
        for block in self.enc_block:
            tokens = block(tokens, mask)
        return tokens


class _InceptionBackbone(nn.Sequential):
    """InceptionV3 up to Mixed_6e, with the original input normalization."""

    def __init__(self) -> None:
        import timm  # slow to import, and only the paper preset needs it

        layers = list(timm.create_model("inception_v3").named_children())
        super().__init__(OrderedDict(layers[: [name for name, _ in layers].index("Mixed_6e") + 1]))

    @override
    def forward(self, images: Tensor) -> Tensor:
        red, green, blue = (1 - images).expand(-1, 3, -1, -1).unbind(1)
        # The scale of blue is a typo in the original code, which the original weights depend on.
        normalized = torch.stack([2 * red - 1, 2 * green - 1, 0.45 / 0.255 * (blue - 0.406) - 0.188], dim=1)
        features: Tensor = super().forward(normalized)  # type: ignore[no-untyped-call]
        return features


def _build_compact_backbone(channels: int) -> nn.Module:
    """Return a CNN from (batch, 1, 64, width) to (batch, channels, 2, width / 32)."""
    layers: list[nn.Module] = [nn.Conv2d(1, 32, 8, stride=4, padding=2), nn.SiLU()]
    for input_channels, output_channels in ((32, 48), (48, 64), (64, channels)):
        layers += [
            nn.Conv2d(input_channels, output_channels, 3, stride=2, padding=1),
            nn.GroupNorm(8, output_channels),
            nn.SiLU(),
        ]
    return nn.Sequential(*layers)


class Codebook(nn.Module):
    """The paper's style-aware vector quantization."""

    usage_counts: Tensor

    def __init__(self, code_count: int, channels: int, *, revives_codes: bool) -> None:
        super().__init__()
        self._revives_codes = revives_codes
        self.embedding = nn.Embedding(code_count, channels)
        nn.init.uniform_(self.embedding.weight, -1 / code_count, 1 / code_count)
        self.register_buffer("usage_counts", torch.zeros(code_count), persistent=False)

    def find_nearest_codes(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the normalized `features` (batch, rows, columns, channels), and the index of each one's code."""
        # The original code normalizes along the width, not the channels.
        normalized = functional.normalize(features.float(), dim=-1).permute(0, 2, 3, 1)
        return normalized, (normalized @ functional.normalize(self.embedding.weight, dim=1).T).argmax(dim=-1)

    def pop_usage_metrics(self) -> dict[str, float]:
        """Return and reset the number of codes used in training, and the perplexity of their distribution."""
        frequencies = self.usage_counts / self.usage_counts.sum().clamp(min=1)
        self.usage_counts.zero_()
        perplexity = torch.special.entr(frequencies).sum().exp()
        return {"codes used": float(frequencies.count_nonzero()), "perplexity": float(perplexity)}

    @override
    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the quantized `features` (batch, channels, rows, columns), and the codebook loss."""
        normalized, indices = self.find_nearest_codes(features)
        if self.training:
            self.usage_counts += indices.flatten().bincount(minlength=len(self.usage_counts))
        codes = self.embedding(indices)
        loss = functional.mse_loss(codes, normalized.detach()) + 0.25 * functional.mse_loss(codes.detach(), normalized)
        if self._revives_codes:  # every code, used or not, also moves toward its nearest feature
            vectors, weight = normalized.detach().flatten(0, 2), self.embedding.weight
            nearest = (weight @ functional.normalize(vectors, dim=1).T).argmax(dim=1)
            loss = loss + functional.mse_loss(weight, vectors[nearest])
        return (normalized + (codes - normalized).detach()).permute(0, 3, 1, 2), loss


class _AttentionPool(nn.Module):
    def __init__(self, token_count: int, channels: int, output_width: int) -> None:
        super().__init__()
        self.pos_embed = nn.Parameter(torch.randn(token_count + 1, 2 * channels) * (2 * channels) ** -0.5)
        self.qkv = nn.Linear(2 * channels, 3 * channels)
        self.proj = nn.Linear(channels, output_width)

    @override
    def forward(self, tokens: Tensor) -> Tensor:
        """Map (batch, tokens, 2 * channels) to (batch, 1 + tokens, output width), with the pooled token first."""
        tokens = torch.cat([tokens.mean(dim=1, keepdim=True), tokens], dim=1)
        projected = self.qkv(tokens + self.pos_embed[: tokens.shape[1]])
        query, key, value = projected.unflatten(2, (3, _POOL_HEAD_COUNT, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value)
        return self.proj(attended.transpose(1, 2).flatten(2))  # type: ignore[no-any-return]


class StyleOutput(NamedTuple):
    """The output of the style encoder."""

    summary: Tensor  # (batch, context width)
    tokens: Tensor  # (batch, tokens, context width)
    codebook_loss: Tensor


def _stretch_and_pad(ink_mask: InkMask, width: int) -> InkMask:
    ink_mask = fill_height(ink_mask)
    ink_mask = resize(ink_mask, min(ink_mask.shape[1] + -ink_mask.shape[1] % _REFERENCE_WIDTH_MULTIPLE, width), HEIGHT)
    return np.pad(ink_mask, ((0, 0), (0, width - ink_mask.shape[1])))


def stack_style_images(
    ink_masks: Sequence[InkMask], config: ConstantConfig, device: torch.device | str = "cpu"
) -> Tensor:
    """Return `ink_masks` as the style encoder's input (batch, 1, 64, config.style_width)."""
    fit_width = repeat_to_width if config.style_fill == "repeat" else _stretch_and_pad
    return stack_ink([fit_width(ink_mask, config.style_width) for ink_mask in ink_masks], 1, device)


class StyleEncoder(nn.Module):
    """A CNN backbone, an optional codebook, and attention pooling."""

    def __init__(self, config: ConstantConfig) -> None:
        super().__init__()
        if config.style_backbone == "inception":
            self.backbone: nn.Module = _InceptionBackbone()
            channels, column_count = 768, config.style_width // 16 - 2
        else:
            channels, column_count = config.context_width, config.style_width // 32
            self.backbone = _build_compact_backbone(channels)
        self.codebook = Codebook(config.codes, channels, revives_codes=config.revives_codes) if config.codes else None
        self.atten_pool = _AttentionPool(2 * column_count, channels, config.context_width)

    @override
    def forward(self, images: Tensor) -> StyleOutput:
        features = self.backbone(images)
        codes, codebook_loss = self.codebook(features) if self.codebook else (0 * features, features.new_zeros(()))
        pooled = self.atten_pool(torch.cat([features, codes], dim=1).flatten(2).transpose(1, 2))
        return StyleOutput(pooled[:, 0], pooled[:, 1:], codebook_loss)
