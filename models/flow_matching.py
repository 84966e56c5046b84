"""Flow matching on a straight path from noise at time 0 to data at time 1.

A `shift` above 1 concentrates the training times and the integration steps near the noise.
"""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor


def _shift_time[Time: (Tensor, float)](uniform_time: Time, shift: float) -> Time:
    return uniform_time / (shift - (shift - 1) * uniform_time)


def sample_path(data: Tensor, shift: float = 1) -> tuple[Tensor, Tensor, Tensor]:
    """Return a random time for each row of `data`, the point on the path at that time, and the target velocity."""
    times = _shift_time(torch.rand(len(data), device=data.device), shift)
    noise = torch.randn_like(data)
    return times, torch.lerp(noise, data, times.view(-1, *[1] * (data.ndim - 1))), data - noise


def integrate_euler(
    predict_velocity: Callable[[Tensor, Tensor], Tensor], noise: Tensor, steps: int, shift: float = 1
) -> Tensor:
    """Integrate `predict_velocity(points, times)` from `noise` to time 1 in `steps` Euler steps."""
    points = noise
    for time, next_time in pairwise(_shift_time(step / steps, shift) for step in range(steps + 1)):
        points = points + predict_velocity(points, noise.new_full((len(points),), time)) * (next_time - time)
    return points
