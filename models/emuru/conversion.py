"""Converts the weights that Emuru's authors published. Their config and model code are never executed."""

import re
from pathlib import Path

import torch
from torch import Tensor, nn

from handwriting.utils.errors import UserError
from models.base import check_tensor_shapes, read_tensors
from models.emuru.config import EmuruConfig

_EMBEDDING_ALIASES = re.compile(r"T5\.(shared|encoder\.embed_tokens|decoder\.embed_tokens)\.weight")


def _get_source_key(target_key: str) -> str:
    key = target_key.removeprefix("network.").replace("vae.network.", "vae.")
    return "T5.shared.weight" if _EMBEDDING_ALIASES.fullmatch(key) else key


def read_original_weights(path: Path, alphabet: str) -> tuple[EmuruConfig, dict[str, Tensor]]:
    """Return the config and tensors in `path`. Sizes are inferred, because the original config only names a T5."""
    tensors = {_get_source_key(key): tensor for key, tensor in read_tensors(path).items()}
    prefix = "T5.encoder.block.0.layer."
    try:
        feed_forward, width = tensors[f"{prefix}1.DenseReluDense.wi.weight"].shape
        heads = tensors[f"{prefix}0.SelfAttention.relative_attention_bias.weight"].shape[1]
        head_width = len(tensors[f"{prefix}0.SelfAttention.q.weight"]) // heads
    except (KeyError, IndexError, ValueError) as error:
        raise UserError(f"{path}: not Emuru's weights (missing or wrong shape: {error}); download them again") from None
    sizes = {"width": width, "feed_forward": feed_forward, "heads": heads, "head_width": head_width}
    for stack in ("encoder", "decoder"):
        sizes[f"{stack}_layers"] = len({key.split(".")[3] for key in tensors if key.startswith(f"T5.{stack}.block.")})
    return EmuruConfig.model_validate(sizes | {"alphabet": alphabet}), tensors


def assign_original_weights(model: nn.Module, tensors: dict[str, Tensor], path: Path) -> None:
    """Assign `tensors`, which were read from `path`, to `model`, which may be on the meta device."""
    targets = {key: tensor for key, tensor in model.state_dict().items() if key != "vae.scale"}
    sources = {key: tensor.float() for key, tensor in tensors.items()}
    if (threshold := sources.get("padding_token_threshold")) is not None:
        sources["padding_token_threshold"] = threshold.squeeze()
    check_tensor_shapes(path, "Emuru", {_get_source_key(key): tensor for key, tensor in targets.items()}, sources)
    sources["T5.shared.weight"] = nn.Parameter(sources["T5.shared.weight"])  # keeps the three aliases tied
    state = {key: sources[_get_source_key(key)] for key in targets}
    model.load_state_dict(state | {"vae.scale": torch.ones(())}, assign=True)
