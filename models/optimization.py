"""Training hyperparameters. Model presets contain them, so this module imports neither torch nor training code."""

import math
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class OptimizationConfig:
    """The hyperparameters of the trainer and its optimizer.

    Attributes:
        batch_size: Examples per batch on each device.
        learning_rate: The peak of the schedule.
        use_muon: Whether Muon updates the hidden weight matrices. AdamW updates all other parameters.
        weight_decay: The decoupled weight decay of all parameters.
        accumulation: Batches per optimizer step.
        ema_decay: If above 0, checkpoints store an exponential moving average of the weights with this decay.
        learning_rate_factors: Pairs of a parameter name suffix and a factor for the Muon updates of those matrices.
    """

    batch_size: int
    learning_rate: float
    use_muon: bool = True
    weight_decay: float = 0.03
    accumulation: int = 1
    ema_decay: float = 0
    learning_rate_factors: tuple[tuple[str, float], ...] = ()


@dataclass(frozen=True, slots=True)
class TrainingLimits:
    """Training ends at whichever limit it reaches first."""

    steps: float = math.inf
    minutes: float = math.inf
