"""Feature extractors for the image-quality scores, with the preprocessing of the HWD package."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn
from torch.nn import functional

from handwriting.utils.errors import UserError

_DEFAULT_INCEPTION = "inception_v3.tv_in1k"
_DEFAULT_VGG = "vgg16.tv_in1k"
# A backbone counts as published only with these file names, because other weights give incomparable values.
_FID_WEIGHTS_FILE = "pt_inception-2015-12-05-6726825d.pth"
_HWD_WEIGHTS_FILE = "VGG16_class_10400.pth"
_FID_CLASS_COUNT = 1008
_HWD_CLASS_COUNT = 10400
_INPUT_HEIGHT = 32
_BATCH_SIZE = 25


@dataclass(frozen=True, slots=True)
class Backbone:
    """A feature extractor, and whether it has the weights that define the published score."""

    name: str
    is_published: bool
    network: Callable[[Tensor], Tensor]  # takes (batch, 3, height, width) in [0, 1]
    device: torch.device


def _load_timm_model(name: str) -> Any:
    import timm

    try:
        return timm.create_model(name, pretrained=True, num_classes=0).eval()
    except Exception as error:  # huggingface_hub propagates many exception types from its HTTP client
        raise UserError(f"timm/{name}: download failed ({type(error).__name__}); check the network") from None


def _load_weights(network: nn.Module, path: Path, expected_file: str) -> None:
    try:
        network.load_state_dict(torch.load(path, "cpu", weights_only=True))
    except Exception as error:  # unpickling raises many exception types
        raise UserError(f"{path}: incompatible weights ({type(error).__name__}); expected {expected_file}") from None
    network.eval()


def _load_fid_inception(path: Path) -> nn.Module:
    from pytorch_fid import inception as fid
    from torchvision.models import Inception3

    # pytorch-fid's builder always downloads its weights, so its modified blocks are installed here instead.
    network = Inception3(_FID_CLASS_COUNT, aux_logits=False, init_weights=False)
    for name, in_channels, pool_features in (("5b", 192, 32), ("5c", 256, 64), ("5d", 288, 64)):
        setattr(network, f"Mixed_{name}", fid.FIDInceptionA(in_channels, pool_features=pool_features))
    for name, channels in (("6b", 128), ("6c", 160), ("6d", 160), ("6e", 192)):
        setattr(network, f"Mixed_{name}", fid.FIDInceptionC(768, channels_7x7=channels))
    network.Mixed_7b, network.Mixed_7c = fid.FIDInceptionE_1(1280), fid.FIDInceptionE_2(2048)
    _load_weights(network, path, _FID_WEIGHTS_FILE)
    network.fc = nn.Identity()
    return network  # type: ignore[no-any-return]


def load_inception(weights: Path | None, device: torch.device) -> Backbone:
    """Load Inception v3 from a pytorch-fid `weights` file, or with timm's ImageNet weights."""
    network = (_load_fid_inception(weights) if weights else _load_timm_model(_DEFAULT_INCEPTION)).to(device)

    def extract_features(pixels: Tensor) -> Tensor:
        return network(2 * functional.interpolate(pixels, 299, mode="bilinear") - 1)  # type: ignore[no-any-return]

    name = weights.name if weights else f"timm/{_DEFAULT_INCEPTION}"
    return Backbone(name, name == _FID_WEIGHTS_FILE, extract_features, device)


def load_vgg(weights: Path | None, device: torch.device) -> Backbone:
    """Load the convolutional layers of VGG16 from an HWD `weights` file, or with timm's ImageNet weights."""
    if weights:
        from torchvision.models import VGG
        from torchvision.models.vgg import cfgs, make_layers

        network = VGG(make_layers(cfgs["D"]), _HWD_CLASS_COUNT, init_weights=False)
        _load_weights(network, weights, _HWD_WEIGHTS_FILE)
    else:
        network = _load_timm_model(_DEFAULT_VGG)
    name = weights.name if weights else f"timm/{_DEFAULT_VGG}"
    return Backbone(name, name == _HWD_WEIGHTS_FILE, network.features.to(device), device)


def _stack_images(images: Sequence[Image.Image], device: torch.device) -> Tensor:
    return torch.from_numpy(np.stack(list(map(np.asarray, images)))).to(device).permute(0, 3, 1, 2) / 255


def binarize(image: Image.Image) -> Image.Image:
    """Apply Otsu's threshold to the per-pixel maximum of the RGB channels."""
    _, binary = cv2.threshold(np.asarray(image).max(axis=2), 0, 255, cv2.THRESH_BINARY | cv2.THRESH_OTSU)
    return Image.fromarray(binary).convert("RGB")


@torch.inference_mode()
def extract_square_features(backbone: Backbone, images: Sequence[Image.Image]) -> np.ndarray:
    """Return the (images, features) of each RGB image's leftmost square. Narrower images are padded with black."""
    squares = [
        image.crop((0, 0, image.height, image.height)).resize((_INPUT_HEIGHT, _INPUT_HEIGHT), Image.Resampling.NEAREST)
        for image in images
    ]
    batches = (_stack_images(batch, backbone.device) for batch in batched(squares, _BATCH_SIZE, strict=False))
    return torch.cat([backbone.network(batch) for batch in batches]).double().cpu().numpy()


@torch.inference_mode()
def extract_column_features(backbone: Backbone, image: Image.Image) -> np.ndarray:
    """Return the (columns, features) of an RGB image scaled to a height of 32 pixels, one column per 32 pixels.

    An image narrower than its height is padded with white.
    """
    padding = max(0, image.height - image.width)
    image = ImageOps.expand(image, (padding // 2, 0, padding - padding // 2, 0), "white")
    image = image.resize((_INPUT_HEIGHT * image.width // image.height, _INPUT_HEIGHT), Image.Resampling.NEAREST)
    return backbone.network(_stack_images([image], backbone.device))[0, :, 0].T.double().cpu().numpy()
