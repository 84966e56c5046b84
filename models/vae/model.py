"""Variational autoencoders between ink masks and latents at one eighth of the resolution."""

from abc import abstractmethod
from pathlib import Path
from typing import Any, Literal, override

import torch
from torch import Tensor, nn
from torch.nn import functional

from handwriting.utils.config import BaseConfig
from handwriting.utils.errors import UserError
from models.base import Model
from models.device import compile_in_training

COLUMN_PIXELS = 8  # the width of one latent column
LATENT_ROWS = 8

_DIFFUSERS_OPTIONS: dict[str, dict[str, Any]] = {
    "emuru": {"out_channels": 1, "block_out_channels": (32, 64, 128, 256)},
    "stable-diffusion": {"out_channels": 3, "block_out_channels": (128, 256, 512, 512)},
}


class VaeConfig(BaseConfig):
    """The architecture and sizes of a VAE."""

    architecture: Literal["compact", "emuru", "stable-diffusion"]
    channels: int  # of the latents
    widths: tuple[int, int] = (48, 64)  # channels of the compact architecture, at 1/4 and 1/8 of the resolution


COMPACT_VAE = VaeConfig(architecture="compact", channels=4)
BASE_VAE = VaeConfig(architecture="compact", channels=4, widths=(64, 96))
EMURU_VAE = VaeConfig(architecture="emuru", channels=1)


class Vae(Model[VaeConfig]):
    """Images are ink coverage (batch, 1, 64, width) in [0, 1], and latents are (batch, channels, 8, width / 8)."""

    model_type = "emuru-vae"
    config_type = VaeConfig
    scale: Tensor  # normalizes latents to about unit variance

    def __init__(self, config: VaeConfig, network: Any) -> None:
        super().__init__(config)
        self.register_buffer("scale", torch.tensor(0.18215 if config.architecture == "stable-diffusion" else 1.0))
        self.network = network.to(memory_format=torch.channels_last)

    @classmethod
    @override
    def from_config(cls, config: VaeConfig) -> Vae:
        return CompactVae(config) if config.architecture == "compact" else DiffusersVae(config)

    @abstractmethod
    def _encode_moments(self, images: Tensor) -> Tensor: ...

    @abstractmethod
    def decode(self, latents: Tensor) -> Tensor:
        """Return the images of scaled `latents`."""

    def compute_posterior(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the unscaled mean and log-variance of the latents."""
        mean, log_variance = self._encode_moments(images).float().chunk(2, dim=1)
        return mean, log_variance.clamp(-30, 20)

    @compile_in_training
    def encode(self, images: Tensor) -> Tensor:
        """Return the scaled posterior mean."""
        return self.compute_posterior(images)[0] * self.scale

    def sample(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return unscaled latents sampled from the posterior, its mean, and its summed KL divergence from the prior."""
        mean, log_variance = self.compute_posterior(images)
        divergence = (mean.square() + log_variance.exp() - 1 - log_variance).sum() / 2
        return mean + torch.randn_like(mean) * (log_variance / 2).exp(), mean, divergence


class _ResidualBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.SiLU(),
            nn.Conv2d(channels, channels, 3, padding=1),
            nn.SiLU(),
            nn.Conv2d(channels, channels, 3, padding=1),
        )

    @override
    def forward(self, features: Tensor) -> Tensor:
        return features + self.layers(features)  # type: ignore[no-any-return]


class CompactVae(Vae):
    """A small CNN. It has no normalization or attention across the width, so latents can be cropped and padded."""

    def __init__(self, config: VaeConfig) -> None:
        outer_width, inner_width = config.widths
        encoder = nn.Sequential(
            nn.Conv2d(1, outer_width, 8, stride=4, padding=2),
            nn.SiLU(),
            nn.Conv2d(outer_width, inner_width, 4, stride=2, padding=1),
            _ResidualBlock(inner_width),
            nn.SiLU(),
            nn.Conv2d(inner_width, 2 * config.channels, 1),
        )
        decoder = nn.Sequential(
            nn.Conv2d(config.channels, inner_width, 3, padding=1),
            _ResidualBlock(inner_width),
            _ResidualBlock(inner_width),
            nn.Conv2d(inner_width, 4 * outer_width, 1),
            nn.PixelShuffle(2),
            _ResidualBlock(outer_width),
            nn.SiLU(),
            nn.Conv2d(outer_width, 16, 3, padding=1),
            nn.PixelShuffle(4),
        )
        super().__init__(config, nn.ModuleDict({"encoder": encoder, "decoder": decoder}))

    @override
    def _encode_moments(self, images: Tensor) -> Tensor:
        return self.network.encoder(images)  # type: ignore[no-any-return]

    @override
    def decode(self, latents: Tensor) -> Tensor:
        return torch.sigmoid(self.network.decoder(latents / self.scale))

    @compile_in_training
    def _compute_reconstruction_losses(self, images: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        latents, mean, divergence = self.sample(images)
        logits = self.network.decoder(latents).float()
        errors = logits.sigmoid() - images
        edge_error = errors.diff(dim=2).abs().mean() + errors.diff(dim=3).abs().mean()
        error = functional.binary_cross_entropy_with_logits(logits, images) + errors.abs().mean() + edge_error / 2
        # A substantial KL weight makes the decoder robust to the generators' errors.
        return {"reconstruction": 10 * error, "kl": 2 * divergence / images.numel()}, mean.detach()

    @override
    def compute_losses(self, images: Tensor) -> dict[str, Tensor]:
        losses, mean = self._compute_reconstruction_losses(images)
        if self.training:
            self.scale.lerp_(mean.square().mean().clamp(min=1e-2).rsqrt(), 0.02)
        return losses


class DiffusersVae(Vae):
    """The `AutoencoderKL` of either paper. Images may also have three channels, as 1 - RGB."""

    def __init__(self, config: VaeConfig) -> None:
        from diffusers import AutoencoderKL  # slow to import, and the compact VAE does not need it

        network = AutoencoderKL(
            down_block_types=("DownEncoderBlock2D",) * 4,
            up_block_types=("UpDecoderBlock2D",) * 4,
            layers_per_block=2,
            latent_channels=config.channels,
            **_DIFFUSERS_OPTIONS[config.architecture],
        )
        for module in network.modules():
            if isinstance(module, nn.Dropout) and config.architecture == "emuru":
                module.p = 0.1
        super().__init__(config, network)

    def load_diffusers_weights(self, directory: Path) -> None:
        """Load the Stable Diffusion VAE in `directory` through diffusers, which converts legacy attention keys."""
        try:
            pretrained = type(self.network).from_pretrained(directory, use_safetensors=True, local_files_only=True)
            self.network.load_state_dict(pretrained.state_dict())
        except (OSError, RuntimeError, ValueError) as error:
            raise UserError(
                f"{directory}: not Stable Diffusion 1's VAE ({' '.join(str(error).split())[:200]}); copy it again"
            ) from None

    @override
    def _encode_moments(self, images: Tensor) -> Tensor:
        moments: Tensor = self.network.encode((1 - 2 * images).expand(-1, 3, -1, -1)).latent_dist.parameters
        return moments

    @override
    def decode(self, latents: Tensor) -> Tensor:
        pixels: Tensor = self.network.decode(latents / self.scale).sample
        return ((1 - pixels.mean(dim=1, keepdim=True)) / 2).clamp(0, 1)

    @override
    def compute_losses(self, images: Tensor) -> dict[str, Tensor]:
        raise NotImplementedError("DiffusersVae is trained with the auxiliary losses in models.vae.auxiliary")
