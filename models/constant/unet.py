"""diffusers' conditional UNet, with each transformer block run twice: on the style tokens, then on the text tokens."""

from dataclasses import dataclass, field
from typing import Any, override

import torch
from diffusers import Transformer2DModel, UNet2DConditionModel
from torch import Tensor, nn
from torch.nn import functional

from models.constant.config import ConstantConfig


def _split_heads(projected: Tensor, head_count: int) -> Tensor:
    return torch.unflatten(projected, 2, (head_count, -1)).transpose(1, 2)


@dataclass(frozen=True)
class CrossAttentionContext:
    """Tokens to attend to. They may cover only the first rows of a batch; other rows get the result of zero tokens."""

    features: Tensor  # (rows, tokens, width)
    mask: Tensor | None = None  # (rows, tokens)
    _kv_cache: dict[nn.Module, tuple[Tensor, Tensor]] = field(default_factory=dict, init=False)

    def attend(self, attention: Any, queries: Tensor) -> Tensor:
        """Return the output of the diffusers layer `attention` for `queries` (batch, positions, width)."""
        if attention not in self._kv_cache:  # keys and values are the same at every sampling step
            keys, values = attention.to_k(self.features), attention.to_v(self.features)
            self._kv_cache[attention] = _split_heads(keys, attention.heads), _split_heads(values, attention.heads)
        row_count, projection = len(self.features), attention.to_out[0]
        attended = functional.scaled_dot_product_attention(
            _split_heads(attention.to_q(queries[:row_count]), attention.heads),
            *self._kv_cache[attention],
            None if self.mask is None else self.mask[:, None, None],
        )
        output = projection(attended.transpose(1, 2).flatten(2))
        return torch.cat([output, projection.bias.expand_as(queries[row_count:])])


class _TwoContextBlock(nn.Module):
    def __init__(self, block: Any) -> None:
        super().__init__()
        self.block = block

    @override
    def forward(self, hidden: Tensor, encoder_hidden_states: tuple[CrossAttentionContext, ...], **_: Any) -> Tensor:
        block = self.block
        for context in encoder_hidden_states:
            hidden = hidden + block.attn1(block.norm1(hidden))
            hidden = hidden + context.attend(block.attn2, block.norm2(hidden))
            hidden = hidden + block.ff(block.norm3(hidden))
        return hidden


def build_unet(config: ConstantConfig) -> Any:
    """Build a UNet whose `encoder_hidden_states` are the `CrossAttentionContext` of the style and of the text."""
    block_prefix = "CrossAttn" if config.full_size_attention else ""
    options: dict[str, Any] = {}
    if config.draft_channels:
        # These models have little attention, so a style vector also reaches every block through the time embedding.
        options = {"class_embed_type": "simple_projection", "time_embedding_dim": 128, "norm_num_groups": 8}
        options["projection_class_embeddings_input_dim"] = config.context_width
    unet = UNet2DConditionModel(
        in_channels=config.vae.channels + config.draft_channels,
        out_channels=config.vae.channels,
        block_out_channels=config.unet_channels,
        layers_per_block=1,
        down_block_types=(f"{block_prefix}DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", f"{block_prefix}UpBlock2D"),
        cross_attention_dim=config.context_width,
        attention_head_dim=4,  # diffusers interprets this as the number of heads
        **options,
    )
    for module in list(unet.modules()):
        if isinstance(module, Transformer2DModel):
            module.transformer_blocks = nn.ModuleList(map(_TwoContextBlock, module.transformer_blocks))
    nn.init.zeros_(unet.conv_out.weight)
    return unet.to(memory_format=torch.channels_last)
