"""Converts the ckpt.pth that CONSTANT's authors published. Only tensors and plain containers are unpickled."""

import pickle
import re
import string
import unicodedata
from pathlib import Path

import torch
from torch import Tensor, nn

from handwriting.utils.errors import UserError
from handwriting.utils.storage import read_text
from models.base import check_tensor_shapes
from models.checkpoint import ORIGINAL_VOCABULARY_FILE
from models.constant.config import ConstantConfig

# In the order of their ids. The final newline of the original vocabulary files counts as a character.
ENGLISH_ALPHABET = string.ascii_uppercase + string.ascii_lowercase + "\n"
VIETNAMESE_ALPHABET = (
    "nhcitg0uamđàolávưkróôypêếbs25ạâedìệểảờấớ1Tứộọ,Cốq.ậMựNx3ủịLíềơKợVEHăã7úẽầụPữổBắý9-ồ ặởùOỹẫ8ò6ừỗĐ4IQẩỏũỉ("
    "GằSDĩẹFXễéf)+õửWAwÔỳJẻỡUỷè:ẳjRẵẢÂ=Yz/%ẦỞÀẬZẤƠ'ĂÓỦƯỌÁĨÊÚỬÍ\"\n"
)
_COMPONENTS = ("diffusion", "style_extractor", "text_encoder")
_UNUSED_KEY = re.compile(r"diffusion\.(betas|alphas\w*|sqrt_\w+|.*\.attnc\..*|.*\.to_kv\.weight)")
_GLYPH_PIXELS = 64  # the original Chinese model generates one square glyph from a reference of one glyph
_KEY_SUBSTITUTIONS = [  # from this project's keys to the original ones, applied in order
    (r"\.backbone", ""),
    (r"^unet", "diffusion.model"),
    (r"time_embedding\.linear_1", "time_embed.0"),
    (r"time_embedding\.linear_2", "time_embed.2"),
    (r"(resnets\.\d)\.norm1", r"\1.in_layers.0"),
    (r"(resnets\.\d)\.conv1", r"\1.in_layers.2"),
    (r"(resnets\.\d)\.norm2", r"\1.out_layers.0"),
    (r"(resnets\.\d)\.conv2", r"\1.out_layers.3"),
    ("time_emb_proj", "emb_layers.1"),
    ("conv_shortcut", "skip_connection"),
    ("conv_in", "input_blocks.0.0"),
    ("conv_norm_out", "out.0"),
    ("conv_out", "out.2"),
    ("down_blocks.0.resnets.0", "input_blocks.1.0"),
    ("down_blocks.0.attentions.0", "input_blocks.1.1"),
    ("down_blocks.0.downsamplers.0.conv", "input_blocks.2.0.op"),
    ("down_blocks.1.resnets.0", "input_blocks.3.0"),
    ("mid_block.resnets.0", "middle_block.0"),
    ("mid_block.attentions.0", "middle_block.1"),
    ("mid_block.resnets.1", "middle_block.2"),
    (r"up_blocks.0.resnets.(\d)", r"output_blocks.\1.0"),
    ("up_blocks.0.upsamplers.0", "output_blocks.1.1"),
    ("up_blocks.1.resnets.0", "output_blocks.2.0"),
    ("up_blocks.1.attentions.0", "output_blocks.2.1"),
    ("up_blocks.1.resnets.1", "output_blocks.3.0"),
    ("up_blocks.1.attentions.1", "output_blocks.3.1"),
    (r"\.0\.block\.", ".0."),
]


def _get_source_key(key: str) -> str:
    for pattern, replacement in _KEY_SUBSTITUTIONS:
        key = re.sub(pattern, replacement, key)
    return key


def _read_pickled_tensors(path: Path) -> dict[str, Tensor]:
    try:
        contents = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        raise UserError(f"{path}: contains objects that could run code; use the authors' unmodified file") from None
    except OSError, RuntimeError:
        raise UserError(
            f"{path}: not a complete PyTorch file; use the authors' ckpt.pth, or download it again"
        ) from None
    # The original demo stores the components at the top level, and the original trainer under "model".
    components = contents.get("model", contents) if isinstance(contents, dict) else {}
    components = components if isinstance(components, dict) else {}
    if missing := [name for name in _COMPONENTS if not isinstance(components.get(name), dict)]:
        raise UserError(f"{path}: not CONSTANT's weights (no {', '.join(missing)}); use the authors' ckpt.pth")
    tensors = {f"{name}.{key}": tensor for name in _COMPONENTS for key, tensor in components[name].items()}
    return {
        key: tensor for key, tensor in tensors.items() if torch.is_tensor(tensor) and not _UNUSED_KEY.fullmatch(key)
    }


def _find_alphabet(path: Path, size: int) -> str:
    vocabulary_path, alphabets = path.with_name(ORIGINAL_VOCABULARY_FILE), [ENGLISH_ALPHABET, VIETNAMESE_ALPHABET]
    if vocabulary_path.exists():
        text = unicodedata.normalize("NFC", read_text(vocabulary_path))
        alphabets = [text, text.rstrip() + "\n"]  # editors change trailing whitespace
    for alphabet in alphabets:
        if len(alphabet) == size:
            return alphabet
    raise UserError(
        f"{path}: the embedding has {size} characters; "
        f"copy the vocabulary file that these weights were trained with, unchanged, to {vocabulary_path}"
    )


def read_original_weights(path: Path) -> tuple[ConstantConfig, dict[str, Tensor]]:
    """Return the config and tensors in `path`. Sizes are inferred, because the file has no config."""
    tensors = _read_pickled_tensors(path)
    try:
        vocabulary_size, width = tensors["text_encoder.embedding.weight"].shape
        code_count = len(tensors["style_extractor.codebook.embedding.weight"])
        style_width = 16 * (len(tensors["style_extractor.atten_pool.pos_embed"]) // 2 + 2)
        channels = len(tensors["diffusion.model.input_blocks.0.0.weight"])
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"{path}: not CONSTANT's weights (missing or wrong shape: {error}); download it again"
        ) from None
    config = ConstantConfig(
        alphabet=_find_alphabet(path, vocabulary_size - 1),
        style_width=style_width,
        codes=code_count,
        context_width=width,
        unet_channels=(channels, channels),
    )
    if style_width == _GLYPH_PIXELS:
        config = config.model_copy(update={"letter_pixels": _GLYPH_PIXELS, "longest_part": 1})
    return config, tensors


def copy_original_weights(network: nn.Module, tensors: dict[str, Tensor], path: Path) -> None:
    """Copy `tensors` from `path` into `network`, except the patch loss's layers, which the demo's file lacks."""
    state = network.state_dict()
    targets = {_get_source_key(key): tensor for key, tensor in state.items() if "patch_contrast" not in key}
    check_tensor_shapes(path, "CONSTANT", targets, tensors)
    for key, tensor in targets.items():
        tensor.copy_(tensors[key])
