"""Finds and downloads checkpoints, and reads their metadata. This module does not import torch.

A checkpoint is a directory with config.json and model.safetensors. Loading one executes no code from it. The
"original format" is that of the weights which the authors of Emuru and CONSTANT published.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from handwriting.utils.cache import fetch_local_path
from handwriting.utils.cli import get_command_name
from handwriting.utils.config import BaseRecord, parse_config
from handwriting.utils.errors import UserError
from handwriting.utils.storage import StoragePath, is_url, read_text, resolve_path, translate_storage_errors

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
RESUME_FILE = "unfinished.safetensors"
ORIGINAL_VOCABULARY_FILE = "vocab.txt"
TRAIN_COMMAND = get_command_name("models.train", "python")
OTHER_LANGUAGES_HINT = (
    f"use the bundled weights (Vietnamese, English, French, German), or fine-tune these with {TRAIN_COMMAND} --init"
)

_ORIGINAL_CONSTANT_FILE = "ckpt.pth"
# The original Emuru accepts any bytes, but was trained on English words only.
_ORIGINAL_EMURU_ALPHABET = "".join(map(chr, range(32, 127)))
# This VAE has Stable Diffusion 1.5's encoder, and thus its latents, with a sharper decoder and the MIT license.
_STABLE_DIFFUSION_VAE = "stabilityai/sd-vae-ft-mse"
_DIFFUSERS_FILES = (CONFIG_FILE, "diffusion_pytorch_model.safetensors")
_HUB_ID_PATTERN = re.compile(r"\w[\w-]*/\w[\w.-]*")


class TrainingHistory(BaseRecord):
    """Totals over all training runs that produced a checkpoint."""

    steps: int = 0
    minutes: float = 0
    real_images: tuple[str, ...] = ()  # digests of the training images, which evaluation must not test on


class CheckpointMetadata(BaseRecord):
    """The contents of config.json."""

    format_version: Literal[1] = 1
    kind: str  # the model type
    config: dict[str, Any]
    training: TrainingHistory
    is_original_format: bool = Field(default=False, exclude=True)

    @property
    def is_paper(self) -> bool:
        """Whether the model has the architecture of the `paper` preset."""
        vae = self.config.get("vae", self.config)
        return self.is_original_format or (isinstance(vae, dict) and vae.get("architecture", "compact") != "compact")


def read_config_file(directory: Path, model_type: str) -> CheckpointMetadata:
    """Read the config.json in `directory`, and check that it describes a model of `model_type`."""
    path = directory / CONFIG_FILE
    if not (path.is_file() and (directory / WEIGHTS_FILE).is_file()):
        alternative = f", or the authors' {_ORIGINAL_CONSTANT_FILE}" if model_type == "constant" else ""
        raise UserError(
            f"{directory}: not a checkpoint; expected a directory with {CONFIG_FILE} and {WEIGHTS_FILE}{alternative}"
        )
    try:
        raw_config = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise UserError(f"{path}: not valid JSON ({error}); copy the checkpoint again") from None
    if isinstance(raw_config, dict) and raw_config.get("model_type") == "emuru":
        config = {"alphabet": _ORIGINAL_EMURU_ALPHABET}
        metadata = CheckpointMetadata(kind="emuru", config=config, training=TrainingHistory(), is_original_format=True)
    else:
        metadata = parse_config(CheckpointMetadata, raw_config, str(path))
    if metadata.kind != model_type:
        raise UserError(
            f"{directory}: contains weights for {metadata.kind}, not {model_type}; use a checkpoint of {model_type}"
        )
    return metadata


def get_bundled_checkpoint(name: str) -> Path:
    """Return the directory of the checkpoint `name` that is installed with the package."""
    return Path(__file__).with_name("weights") / name


def get_default_verifier(generator_configs: Iterable[Mapping[str, Any]]) -> Path:
    """Return the bundled `recognizer` if any generator is a segment model, and otherwise the stricter `reader`."""
    has_segment_model = any(config.get("writer_width") for config in generator_configs)
    return get_bundled_checkpoint("recognizer" if has_segment_model else "reader")


def contains_checkpoint(directory: Path) -> bool:
    """Return whether `directory` contains either file of a checkpoint."""
    return any((directory / name).exists() for name in (CONFIG_FILE, WEIGHTS_FILE))


def is_training_finished(directory: Path) -> bool:
    """Return whether `directory` contains a checkpoint and no state of an interrupted training run."""
    return contains_checkpoint(directory) and not (directory / RESUME_FILE).exists()


def find_original_constant_file(checkpoint: Path) -> Path | None:
    """Return CONSTANT's ckpt.pth if `checkpoint` is that file or its directory."""
    path = checkpoint if checkpoint.suffix.lower() in (".pth", ".pt") else checkpoint / _ORIGINAL_CONSTANT_FILE
    return path if path.is_file() and not contains_checkpoint(checkpoint) else None


def _download_from_hub(hub_id: str, file_names: Sequence[str], context: str, hint: str) -> Path:
    import huggingface_hub  # slow to import, and seldom needed

    try:
        return Path(huggingface_hub.snapshot_download(hub_id, allow_patterns=list(file_names)))
    except Exception as error:  # the client propagates the many exception types of its HTTP transport
        raise UserError(
            f"{hub_id}: {context} not downloadable from Hugging Face ({type(error).__name__}); {hint}"
        ) from None


def is_hub_id(name: str, base_directory: StoragePath) -> bool:
    """Return whether `name` is a Hugging Face id rather than a path relative to `base_directory`."""
    if not _HUB_ID_PATTERN.fullmatch(name) or name.endswith(".pth"):
        return False
    # If a directory "runs" exists, "runs/best" is a mistyped path and should not be sent to a server.
    with translate_storage_errors(base_directory):
        return not (base_directory / name).parent.exists()


def download_checkpoint(hub_id: str) -> Path:
    """Download only the two checkpoint files of `hub_id`, and return their directory."""
    hint = "check the id and the network, or download it manually and pass the directory"
    return _download_from_hub(hub_id, (CONFIG_FILE, WEIGHTS_FILE), "not a local directory, and", hint)


def find_checkpoint(name: str | Path) -> Path:
    """Return a local path for `name`, which is a path, an object storage URL or a Hugging Face id."""
    if is_url(name):
        return fetch_local_path(resolve_path(name))
    return download_checkpoint(str(name)) if is_hub_id(str(name), Path()) else Path(name).expanduser().absolute()


def find_stable_diffusion_vae(original_file: Path | None) -> Path:
    """Return the directory `vae` next to `original_file`, which lacks a VAE, or else download the VAE."""
    if original_file and (directory := original_file.with_name("vae")).is_dir():
        return directory
    destination = directory if original_file else "a directory, and pass that as --vae"
    hint = f"check the network, or copy its {' and '.join(_DIFFUSERS_FILES)} to {destination}"
    context = "the paper's CONSTANT needs this VAE, but it is"
    return _download_from_hub(_STABLE_DIFFUSION_VAE, _DIFFUSERS_FILES, context, hint)


def list_checkpoint_files(checkpoint: Path) -> list[Path]:
    """Return all files that determine the output of the model in `checkpoint`."""
    if (path := find_original_constant_file(checkpoint)) is None:
        return [checkpoint / CONFIG_FILE, checkpoint / WEIGHTS_FILE]
    vae_directory = find_stable_diffusion_vae(path)
    optional_paths = [path.with_name(ORIGINAL_VOCABULARY_FILE), *(vae_directory / name for name in _DIFFUSERS_FILES)]
    return [path, *filter(Path.is_file, optional_paths)]
