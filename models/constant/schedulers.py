"""The two noise processes, each with its training loss and its sampler: the paper's diffusion, and flow matching."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from diffusers import DDIMScheduler, DPMSolverMultistepScheduler
from torch import Tensor
from torch.nn import functional

from models.constant.config import ConstantConfig
from models.flow_matching import integrate_euler, sample_path

type Predictor = Callable[[Tensor, Tensor], Tensor]  # from noisy latents and timesteps (0 to 1000) to the UNet's output

_TIMESTEP_COUNT = 1000
_NOISE_SCHEDULE = _TIMESTEP_COUNT, 1e-4, 0.02, "linear"
_FLOW_SHIFT = 2  # letters and accents are decided early on the path, so training and sampling concentrate there


class DenoisingOutput(NamedTuple):
    """The result of one training pass at random timesteps."""

    loss: Tensor
    prediction: Tensor  # the UNet's output
    clean_latents: Tensor  # as estimated from `prediction`


class DiffusionScheduler:
    """Noise prediction, sampled with DDIM (`solver` "first-order") or DPM-Solver++. Sampling is not thread-safe."""

    def __init__(self, steps: int, solver: str) -> None:
        self.steps = steps
        self._scheduler = (
            DDIMScheduler(*_NOISE_SCHEDULE, clip_sample=False, timestep_spacing="trailing")
            if solver == "first-order"
            else DPMSolverMultistepScheduler(*_NOISE_SCHEDULE, timestep_spacing="trailing")
        )

    def compute_loss(self, predict: Predictor, latents: Tensor) -> DenoisingOutput:
        """Add noise to `latents`, and score the noise that `predict` returns."""
        timesteps = torch.randint(_TIMESTEP_COUNT, (len(latents),), device=latents.device)
        alphas_cumprod = self._scheduler.alphas_cumprod.to(latents.device)[timesteps].view(-1, 1, 1, 1)
        noise = torch.randn_like(latents)
        noisy = self._scheduler.add_noise(latents, noise, timesteps)
        prediction = predict(noisy, timesteps)
        clean_latents = (noisy - (1 - alphas_cumprod).sqrt() * prediction) / alphas_cumprod.sqrt()
        return DenoisingOutput(functional.mse_loss(prediction, noise), prediction, clean_latents)

    def sample(self, predict: Predictor, noise: Tensor) -> Tensor:
        """Return clean latents shaped like `noise`."""
        self._scheduler.set_timesteps(self.steps)
        latents = noise
        for timestep in self._scheduler.timesteps:
            prediction = predict(latents, noise.new_full((len(noise),), int(timestep)))
            latents = self._scheduler.step(prediction, timestep, latents).prev_sample
        return latents


class FlowScheduler:
    """Velocity prediction, sampled with Euler steps."""

    def __init__(self, steps: int) -> None:
        self.steps = steps

    def compute_loss(self, predict: Predictor, latents: Tensor) -> DenoisingOutput:
        """Add noise to `latents`, and score the velocity that `predict` returns."""
        times, points, velocity = sample_path(latents, _FLOW_SHIFT)
        prediction = predict(points, times * _TIMESTEP_COUNT)
        clean_latents = points + (1 - times.view(-1, 1, 1, 1)) * prediction
        return DenoisingOutput(functional.mse_loss(prediction, velocity), prediction, clean_latents)

    def sample(self, predict: Predictor, noise: Tensor) -> Tensor:
        """Return clean latents shaped like `noise`."""
        return integrate_euler(
            lambda points, times: predict(points, times * _TIMESTEP_COUNT), noise, self.steps, _FLOW_SHIFT
        )


type Scheduler = DiffusionScheduler | FlowScheduler


def build_scheduler(config: ConstantConfig, steps: int | None = None) -> Scheduler:
    """Build the scheduler of `config`. Explicit `steps` select the second-order solver, which needs fewer."""
    if config.process == "flow":
        return FlowScheduler(steps or config.steps)
    return DiffusionScheduler(steps, "second-order") if steps else DiffusionScheduler(config.steps, config.solver)


def apply_guidance(conditional: Tensor, unconditional: Tensor, scale: float, rescale: float) -> Tensor:
    """Return the guided prediction, moved by the fraction `rescale` to the standard deviation of `conditional`."""
    guided = unconditional + scale * (conditional - unconditional)
    axes = (1, 2, 3)
    # Unlike diffusers' rescale_noise_cfg, this stays finite for an untrained UNet, whose output is constant.
    rescaled = guided * conditional.std(axes, keepdim=True) / guided.std(axes, keepdim=True).clamp(min=1e-8)
    return torch.lerp(guided, rescaled, rescale)
