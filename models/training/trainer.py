"""The resumable training loop of all models. Under `accelerate launch` it runs on several devices."""

import json
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, override

import safetensors.torch
import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.utils import broadcast, send_to_device
from safetensors import SafetensorError, safe_open
from torch import Tensor

from handwriting.utils.errors import UserError
from handwriting.utils.storage import open_atomic_path
from models.base import Model
from models.checkpoint import RESUME_FILE, TRAIN_COMMAND
from models.device import enable_compilation, has_fast_bfloat16
from models.optimization import OptimizationConfig, TrainingLimits
from models.training.optimizer import ExponentialMovingAverage, MuonAdamW

logger = logging.getLogger(__name__)

_WARMUP_STEPS = 60
_DECAY_FRACTION = 0.6  # the learning rate decays linearly over this last fraction of the run
_FINAL_LEARNING_RATE_FACTOR = 0.01
_MAX_GRADIENT_NORM = 1.0
_CUDA_SYNC_INTERVAL_STEPS = 10  # reading a value from the GPU stalls the host, so most steps read none
_MIN_TRAINING_TO_CALLBACK_RATIO = 10  # saving a large model is slow, and must not dominate the run time
_STATE_FORMAT_VERSION = "2"


@dataclass(frozen=True, slots=True)
class Progress:
    """A report to the callback. `metrics` has the mean losses since the last report, then the model's counters."""

    step: int
    minutes: float
    progress_fraction: float
    metrics: dict[str, float]

    @property
    def is_finished(self) -> bool:
        """Whether this is the last report."""
        return self.progress_fraction == 1


class _LossModule(torch.nn.Module):
    """Exposes `compute_losses` as `forward`, the only method that autocast and DistributedDataParallel wrap."""

    def __init__(self, model: Model[Any]) -> None:
        super().__init__()
        self.model = model

    @override
    def forward(self, batch: Any) -> dict[str, Tensor]:
        return self.model.compute_losses(batch)


def create_accelerator(device: torch.device) -> Accelerator:
    """Return an accelerator for `device`, with bfloat16 mixed precision if the hardware supports it."""
    return Accelerator(
        cpu=device.type == "cpu",
        mixed_precision="bf16" if has_fast_bfloat16(device) else "no",
        kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=True)],
    )


def read_run_id(directory: Path) -> str | None:
    """Return the id of the unfinished run in `directory`, or None. Raise UserError if it cannot be resumed."""
    path = directory / RESUME_FILE
    if not path.exists():
        return None
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
    except OSError, SafetensorError:
        metadata = {}
    if metadata.get("format_version") == _STATE_FORMAT_VERSION:
        return str(metadata["run"])
    cause = "was written by another version of inkmill" if "run" in metadata else "is corrupt"
    raise UserError(
        f"{path}: cannot be resumed, because it {cause}. Delete {directory} to restart or, with {TRAIN_COMMAND}, "
        f"continue from its weights with --init {directory} and another --out"
    )


class Trainer:
    """Trains `model` in place.

    With a `state_directory`, `save_state` stores the full training state there under `run_id`, and `fit` resumes from
    it. `compiles` enables torch.compile for the functions that are decorated with `compile_in_training`.
    """

    def __init__(
        self,
        model: Model[Any],
        config: OptimizationConfig,
        limits: TrainingLimits,
        accelerator: Accelerator,
        *,
        state_directory: Path | None = None,
        run_id: str = "",
        compiles: bool = False,
    ) -> None:
        self._model = model.to(accelerator.device)
        self._config = config
        self._limits = limits
        self._accelerator = accelerator
        self._state_directory = state_directory
        self._run_id = run_id
        self._compiles = compiles
        self._parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._optimizer = MuonAdamW(model, config)
        self.moving_average = ExponentialMovingAverage(self._parameters, config.ema_decay)
        self._loss_module = accelerator.prepare_model(_LossModule(model))
        self._initial_history = model.history
        self._step = 0
        self._minutes = 0.0

    @property
    def _progress_fraction(self) -> float:
        return min(1, max(self._step / self._limits.steps, self._minutes / self._limits.minutes))

    def fit(
        self,
        iterate_batches: Callable[[int], Iterator[Any]],
        callback: Callable[[Progress], None],
        *,
        report_seconds: float,
        report_steps: int = 0,
    ) -> None:
        """Resume if there is a saved state, train until a limit is reached, and delete the saved state.

        Args:
            iterate_batches: Returns the batches from a batch index on. Their tensors are moved to the device.
            callback: Called on the main process, with the model in eval mode, for each report and after the last step.
            report_seconds: The minimum time between reports. It is extended if `callback` is slow.
            report_steps: If above 0, there is also a report at each multiple of it.
        """
        self._load_state()
        self._accelerator.gradient_accumulation_steps = self._config.accumulation
        batches = iterate_batches(self._step * self._config.accumulation)
        sync_interval = _CUDA_SYNC_INTERVAL_STEPS if self._accelerator.device.type == "cuda" else 1
        start_time = time.monotonic() - 60 * self._minutes
        next_report_time = time.monotonic() + report_seconds
        losses: dict[str, list[Tensor]] = defaultdict(list)
        gradient_norms: list[Tensor] = []
        while self._progress_fraction < 1:
            gradient_norms.append(self._run_step(batches, losses))
            is_report_step = report_steps > 0 and self._step % report_steps == 0
            if self._step % sync_interval and not is_report_step and self._progress_fraction < 1:
                continue
            self._check_finite(gradient_norms)
            gradient_norms.clear()
            # All processes use the main process's clock, or they would stop at different steps.
            clock = torch.tensor([time.monotonic() - start_time, time.monotonic() >= next_report_time])
            elapsed_seconds, is_report_time = broadcast(clock.to(self._accelerator.device)).tolist()
            self._minutes = elapsed_seconds / 60
            if is_report_time or is_report_step or self._progress_fraction == 1:
                report_start_time = time.monotonic()
                self._report_progress(losses, callback)
                losses.clear()
                min_interval = _MIN_TRAINING_TO_CALLBACK_RATIO * (time.monotonic() - report_start_time)
                next_report_time = time.monotonic() + max(report_seconds, min_interval)
        if self._state_directory and self._accelerator.is_main_process:
            (self._state_directory / RESUME_FILE).unlink(missing_ok=True)

    def _run_step(self, batches: Iterator[Any], losses: dict[str, list[Tensor]]) -> Tensor:
        """Take one optimizer step, append its loss terms to `losses`, and return the gradient norm before clipping."""
        accelerator = self._accelerator
        self._model.train()
        for _ in range(self._config.accumulation):
            with accelerator.accumulate(self._loss_module), enable_compilation(is_enabled=self._compiles):
                terms = self._loss_module(send_to_device(next(batches), accelerator.device, non_blocking=True))
                accelerator.backward(sum(terms.values()))
            for name, term in terms.items():
                losses[name].append(term.detach())
        gradient_norm = torch.nn.utils.clip_grad_norm_(self._parameters, _MAX_GRADIENT_NORM)
        warmup_factor = (self._step + 1) / _WARMUP_STEPS
        decay_factor = _FINAL_LEARNING_RATE_FACTOR + (1 - self._progress_fraction) / _DECAY_FRACTION
        for group in self._optimizer.param_groups:
            group["lr"] = self._config.learning_rate * min(1, warmup_factor, decay_factor)
        self._optimizer.step()
        self._optimizer.zero_grad()
        self.moving_average.update(self._step)
        self._step += 1
        return gradient_norm

    def _check_finite(self, gradient_norms: list[Tensor]) -> None:
        """Raise UserError unless `gradient_norms`, those of the most recent steps, are all finite."""
        is_finite = torch.stack(gradient_norms).isfinite().tolist()
        if not all(is_finite):
            step = self._step - len(is_finite) + is_finite.index(False)
            raise UserError(f"training diverged at step {step}; try a lower --learning-rate")

    def _report_progress(self, losses: dict[str, list[Tensor]], callback: Callable[[Progress], None]) -> None:
        history = self._initial_history
        totals = {"steps": history.steps + self._step, "minutes": round(history.minutes + self._minutes, 2)}
        self._model.history = history.model_copy(update=totals)
        self._model.eval()
        metrics = {name: torch.stack(values).mean().item() for name, values in losses.items()}
        metrics |= self._model.pop_metrics()
        if self._accelerator.is_main_process:
            callback(Progress(self._step, self._minutes, self._progress_fraction, metrics))

    def _get_state_tensors(self) -> dict[str, Tensor]:
        """Return the live tensors of the training state by name. Unlike in a state dict, tied weights occur once."""
        model_tensors = (*self._model.named_parameters(), *self._model.named_buffers())
        tensors = {f"model.{name}": tensor.data for name, tensor in model_tensors}
        tensors |= {f"average.{index}": average for index, average in enumerate(self.moving_average.averages)}
        for index, state in self._optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer.{index}.{name}": tensor for name, tensor in state.items()}
        return tensors

    def save_state(self) -> None:
        """Store the training state at full precision, unless training has finished. Call this from the callback."""
        if not self._state_directory or self._progress_fraction == 1:
            return
        tensors = {name: tensor.contiguous() for name, tensor in self._get_state_tensors().items()}
        position = json.dumps([self._step, self._minutes])
        metadata = {"format_version": _STATE_FORMAT_VERSION, "run": self._run_id, "position": position}
        with open_atomic_path(self._state_directory / RESUME_FILE) as path:
            try:
                safetensors.torch.save_file(tensors, path, metadata)
            except SafetensorError as error:
                raise OSError(error) from None

    def _load_state(self) -> None:
        if not self._state_directory or read_run_id(self._state_directory) != self._run_id:
            return
        with safe_open(self._state_directory / RESUME_FILE, "pt") as file:
            self._step, self._minutes = json.loads(file.metadata()["position"])
            for name, tensor in self._get_state_tensors().items():
                tensor.copy_(file.get_tensor(name))
        if self._accelerator.is_main_process:
            logger.info("Resuming at step %d.", self._step)
