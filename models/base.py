"""The base class of all models, and the serialization of their weights."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from handwriting.utils.config import BaseConfig, parse_config
from handwriting.utils.errors import UserError
from handwriting.utils.storage import write_atomically
from models.checkpoint import CONFIG_FILE, WEIGHTS_FILE, CheckpointMetadata, TrainingHistory, read_config_file

_MIN_QUANTIZED_ELEMENTS = 20_000
_SCALE_SUFFIX = ":row_scales"
_MAX_REPORTED_KEYS = 8


def _create_load_error(path: Path, error: Exception) -> UserError:
    return UserError(f"{path}: cannot be loaded ({' '.join(str(error).split())[:300]}); copy the checkpoint again")


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Read a safetensors file, and dequantize its int8 matrices."""
    try:
        tensors = safetensors.torch.load_file(path)
        for name in [name for name in tensors if name + _SCALE_SUFFIX in tensors]:
            tensors[name] = tensors[name] * tensors.pop(name + _SCALE_SUFFIX)
    except (OSError, RuntimeError, SafetensorError) as error:
        raise _create_load_error(path, error) from None
    return tensors


def check_tensor_shapes(
    path: Path, model_name: str, expected: Mapping[str, Tensor], actual: Mapping[str, Tensor]
) -> None:
    """Raise `UserError` unless `actual`, which was read from `path`, has exactly the keys and shapes of `expected`."""
    mismatches = {
        "missing": expected.keys() - actual.keys(),
        "unexpected": actual.keys() - expected.keys(),
        "wrong shape": {key for key in expected.keys() & actual.keys() if actual[key].shape != expected[key].shape},
    }
    errors = [
        f"{category}: {', '.join(sorted(keys)[:_MAX_REPORTED_KEYS])}"
        + (f" and {len(keys) - _MAX_REPORTED_KEYS} more" if len(keys) > _MAX_REPORTED_KEYS else "")
        for category, keys in mismatches.items()
        if keys
    ]
    if errors:
        raise UserError(f"{path}: does not match {model_name} ({'; '.join(errors)}); download the weights again")


class Model[Config: BaseConfig](torch.nn.Module, ABC):
    """A network that is built from a config, and saved together with it."""

    model_type: ClassVar[str]  # stored as `kind` in config.json
    config_type: type[Config]
    __call__: Callable[..., Any]

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.history = TrainingHistory()

    @classmethod
    def from_config(cls, config: Config) -> Self:
        """Build an untrained model. An override may choose a subclass."""
        return cls(config)

    @abstractmethod
    def compute_losses(self, batch: Any, /) -> dict[str, Tensor]:
        """Return the weighted loss terms by name. Training minimizes their sum."""

    def pop_metrics(self) -> dict[str, float]:
        """Return and reset the training metrics, other than losses, that accumulated since the last call."""
        return {}

    @property
    def vocabulary(self) -> list[str]:
        """The name of each row in the weights that have one row per symbol."""
        return []

    def copy_with_config(self, **changes: Any) -> Self:
        """Return a copy with config `changes`, such as a larger alphabet. Existing symbols keep their weights."""
        model = self.from_config(self.config.model_copy(update=changes))
        rows, weights = [model.vocabulary.index(name) for name in self.vocabulary], model.state_dict()
        for name, tensor in self.state_dict().items():
            weights[name][... if tensor.shape == weights[name].shape else rows] = tensor
        model.history = self.history
        return model

    def save(self, directory: Path, *, quantize: bool = False) -> None:
        """Write a float16 checkpoint. With `quantize`, large matrices are int8 with one scale per row."""
        tensors = {}
        for name, tensor in self.state_dict().items():
            tensor = tensor.detach().cpu()
            if quantize and tensor.ndim > 1 and tensor.numel() >= _MIN_QUANTIZED_ELEMENTS:
                scales = tensor.abs().amax(dim=tuple(range(1, tensor.ndim)), keepdim=True).clamp(min=1e-12) / 127
                tensor, tensors[name + _SCALE_SUFFIX] = (tensor / scales).round().to(torch.int8), scales.contiguous()
            dtype = torch.float16 if tensor.is_floating_point() else tensor.dtype
            tensors[name] = tensor.to(dtype, copy=True).contiguous()
        config = self.config.model_dump(mode="json")
        metadata = CheckpointMetadata(kind=self.model_type, config=config, training=self.history)
        write_atomically(directory / WEIGHTS_FILE, safetensors.torch.save(tensors))
        write_atomically(directory / CONFIG_FILE, metadata.model_dump_json(indent=1) + "\n")

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Load the checkpoint in `directory`, on the CPU and in evaluation mode."""
        metadata = read_config_file(directory, cls.model_type)
        model = cls.from_config(parse_config(cls.config_type, metadata.config, str(directory / CONFIG_FILE)))
        try:
            model.load_state_dict(read_tensors(directory / WEIGHTS_FILE))
        except RuntimeError as error:
            raise _create_load_error(directory / WEIGHTS_FILE, error) from None
        model.history = metadata.training
        return model.eval()
