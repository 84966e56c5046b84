"""Build the training configs of VietOCR, PaddleOCR and PARSeq from the paths and statistics of an export."""

import math
import string
import unicodedata
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, PositiveInt

from handwriting.recipe_file import ConfigDict, merge_configs, parse_yaml
from handwriting.utils.config import parse_config
from handwriting.utils.errors import UserError
from handwriting.utils.storage import read_text
from pipeline.exporters.examples import ExportStats

LABEL_FILE = "labels.txt"
VIETOCR_DATASET_NAME = "inkmill"

# A valid --config has at least one of these top-level keys.
_CONFIG_SECTIONS = {"vietocr": ("vocab", "dataset", "trainer", "backbone"), "paddleocr": ("Global",)}
_VIETOCR_MAX_PIXELS = 64 * 1024  # its transformer has 1,024 positions of 16 x 4 pixels each
_PADDLE_SPECIAL_TOKEN_COUNT = 2  # attention decoders add a start and an end token to the label
_PADDLE_POOLING_BACKBONES = ("PPLCNet", "PPHGNet")  # PP-OCRv4 and v5, which pool any width to fixed frames in training
_PADDLE_POOLED_FRAMES = 40
_PADDLE_SVTR_FRAMES = 25
_PADDLE_FRAME_WIDTH_PIXELS = 8  # in all other backbones
_PARSEQ_CHARACTERS = frozenset(string.digits + string.ascii_letters + string.punctuation)
_PARSEQ_MAX_LABEL_LENGTH = 25
_PARSEQ_HEIGHT_PIXELS = 32
_PARSEQ_ASPECT_RATIO = 4
_PARSEQ_BATCH_SIZE = 384


def _build_vietocr_vocabulary() -> str:
    """Return the 229 characters of the pretrained models, in the order of their output layer."""
    tones = ("", *"\u0300\u0309\u0303\u0301\u0323")
    letters = (
        unicodedata.normalize("NFC", base + tone)
        for base in "aăâbcdđeêfghijklmnoôơpqrstuưvwxyz"
        for tone in (tones if base in "aăâeêioôơuưy" else ("",))
    )
    return "".join(letter + letter.upper() for letter in letters) + string.digits + string.punctuation + " "


class _VietOcrDatasetConfig(BaseModel, strict=True):
    image_height: PositiveInt = 32
    image_min_width: PositiveInt = 32


class _VietOcrTrainerConfig(BaseModel, strict=True):
    batch_size: PositiveInt = 32


class VietOcrConfig(BaseModel, strict=True):
    """The keys of a VietOCR config that the export depends on, with VietOCR's defaults."""

    vocab: str = _build_vietocr_vocabulary()
    dataset: _VietOcrDatasetConfig = _VietOcrDatasetConfig()
    trainer: _VietOcrTrainerConfig = _VietOcrTrainerConfig()

    def compute_max_width(self, stats: ExportStats) -> int:
        """Return the `image_max_width` that fits 95% of the images, up to the limit of the transformer."""
        height = self.dataset.image_height
        return max(self.dataset.image_min_width, min(height * stats.p95_aspect_ratio, _VIETOCR_MAX_PIXELS // height))

    def find_missing_characters(self, stats: ExportStats) -> str:
        """Return the label characters that are not in `vocab`, sorted."""
        return "".join(sorted(stats.label_characters - set(self.vocab)))


def read_trainer_config(path: Path, format_name: str) -> ConfigDict:
    """Read the YAML file of `--config`, and check that it is a config for the trainer `format_name`."""
    if format_name not in _CONFIG_SECTIONS:
        raise UserError(f"--config {path} requires --format {' or '.join(_CONFIG_SECTIONS)}, not {format_name}.")
    config = parse_yaml(read_text(path), str(path))
    if not isinstance(config, dict) or config.keys().isdisjoint(_CONFIG_SECTIONS[format_name]):
        raise UserError(f"--config {path} is not a {format_name} config. Pass the YAML file that you train with.")
    if format_name == "vietocr":
        parse_config(VietOcrConfig, config, str(path))
    return config


def build_vietocr_config(
    base_config: ConfigDict, stats: ExportStats, split_directories: Mapping[str, Path], output_directory: Path
) -> ConfigDict:
    """Return `base_config` with the export's label files, vocabulary and image width."""
    config = VietOcrConfig.model_validate(base_config)
    label_files = {
        split_name: (directory / LABEL_FILE).relative_to(output_directory).as_posix()
        for split_name, directory in split_directories.items()
    }
    dataset = {
        "name": VIETOCR_DATASET_NAME,
        "data_root": str(output_directory),
        "train_annotation": label_files["train"],
        "valid_annotation": label_files.get("val"),
        **config.dataset.model_dump(),
        "image_max_width": config.compute_max_width(stats),
    }
    # Append new characters, so that the pretrained rows of the embedding and the output layer keep their indices.
    vocabulary = config.vocab + config.find_missing_characters(stats)
    return merge_configs(base_config, {"vocab": vocabulary, "dataset": dataset})


def _find_values(node: Any, key: str) -> Iterator[Any]:
    """Yield every value of `key`, at any depth. A distillation config has several models."""
    if isinstance(node, dict) and key in node:
        yield node[key]
    if isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _find_values(child, key)


def _find_backbones(config: ConfigDict) -> list[ConfigDict]:
    return [node for node in _find_values(config, "Backbone") if isinstance(node, dict)]


def get_paddle_frame_limit(config: ConfigDict) -> float:
    """Return the backbone's number of CTC frames in training, or infinity if it grows with the image width."""
    if not config:
        return _PADDLE_POOLED_FRAMES
    limits = [math.inf]
    for backbone in _find_backbones(config):
        if str(backbone.get("name")).startswith(_PADDLE_POOLING_BACKBONES):
            limits.append(_PADDLE_POOLED_FRAMES)
        elif backbone.get("name") == "SVTRNet":
            limits.append(backbone.get("out_char_num", _PADDLE_SVTR_FRAMES))
    return min(limits)


def has_fixed_input_size(config: ConfigDict) -> bool:
    """Return whether a backbone in the PaddleOCR `config` has an `img_size`."""
    return any("img_size" in backbone for backbone in _find_backbones(config))


def read_paddle_dictionary(config: ConfigDict, config_path: Path) -> list[str]:
    """Return the entries of the dictionary that `config` names, or [] if the file is not found."""
    relative_path = str(next(_find_values(config, "character_dict_path"), None))  # to PaddleOCR's repository
    candidates = (directory / relative_path for directory in (*config_path.absolute().parents, Path.cwd()))
    path = next(filter(Path.is_file, candidates), None)
    return read_text(path).replace("\r\n", "\n").removesuffix("\n").split("\n") if path else []


def _widen_shape(shape: Any, aspect_ratio: int, min_width: int) -> Any:
    """Increase the width in `shape`, which lists the height, the width and optionally the channels in any order."""
    if not (isinstance(shape, list) and len(shape) >= 2 and all(isinstance(size, int) for size in shape)):
        return shape
    *_, height, width = sorted(shape)
    return [max(width, height * aspect_ratio, min_width) if size == width else size for size in shape]


def _widen_shapes(node: Any, aspect_ratio: int, min_width: int, key: str = "") -> Any:
    """Widen every input shape below `node`. PaddleOCR repeats the shape in its transforms and its sampler."""
    if key in ("image_shape", "d2s_train_image_shape"):
        return _widen_shape(node, aspect_ratio, min_width)
    if key == "scales" and isinstance(node, list):
        return [_widen_shape(shape, aspect_ratio, min_width) for shape in node]
    if isinstance(node, dict):
        return {name: _widen_shapes(child, aspect_ratio, min_width, name) for name, child in node.items()}
    return [_widen_shapes(child, aspect_ratio, min_width) for child in node] if isinstance(node, list) else node


def _set_label_lengths(node: Any, length: int, concatenated_length: int, key: str = "") -> Any:
    """Set every `max_text_length` below `node`. RecConAug, which concatenates examples, gets `concatenated_length`."""
    if key == "max_text_length":
        return length
    if key == "RecConAug":
        return {**(node or {}), "max_text_length": concatenated_length}
    if isinstance(node, dict):
        return {name: _set_label_lengths(child, length, concatenated_length, name) for name, child in node.items()}
    if isinstance(node, list):
        return [_set_label_lengths(child, length, concatenated_length) for child in node]
    return node


def build_paddle_config(
    base_config: ConfigDict, stats: ExportStats, split_directories: Mapping[str, Path], dictionary_path: Path
) -> ConfigDict:
    """Return `base_config` with the export's label files, dictionary, label length and image width."""
    overrides: ConfigDict = {
        "Global": {"character_dict_path": str(dictionary_path), "use_space_char": True, "max_text_length": 0}
    }
    for split_name, directory in split_directories.items():
        dataset = {"data_dir": str(directory), "label_file_list": [str(directory / LABEL_FILE)], "ratio_list": [1.0]}
        overrides["Train" if split_name == "train" else "Eval"] = {"dataset": dataset | {"ds_width": False}}
    frame_limit = get_paddle_frame_limit(base_config)
    # A label of n characters needs at most 2n - 1 frames.
    concatenated_length = int(min(frame_limit, stats.max_ctc_frames) + 1) // 2
    config: ConfigDict = _set_label_lengths(
        merge_configs(base_config, overrides), stats.max_label_length + _PADDLE_SPECIAL_TOKEN_COUNT, concatenated_length
    )
    if has_fixed_input_size(base_config):
        return config
    min_width = _PADDLE_FRAME_WIDTH_PIXELS * (stats.max_ctc_frames + _PADDLE_SPECIAL_TOKEN_COUNT)
    if frame_limit == math.inf:
        return dict(_widen_shapes(config, stats.p95_aspect_ratio, min_width))
    # A wider input adds no frames in training, but it does in validation, which uses complete lines.
    if "Eval" in config:
        config["Eval"] = _widen_shapes(config["Eval"], stats.max_aspect_ratio, min_width)
    return config


def fits_pretrained_parseq(stats: ExportStats) -> bool:
    """Return whether every label is within the character set and the label length of the pretrained PARSeq."""
    return stats.label_characters <= _PARSEQ_CHARACTERS and stats.max_label_length <= _PARSEQ_MAX_LABEL_LENGTH


def _escape_interpolation(value: str) -> str:
    return value.replace("${", r"\${")


def build_parseq_config(stats: ExportStats, alphabet: str, root_directory: str) -> ConfigDict:
    """Return a Hydra experiment config. It is a file because Hydra rejects most non-ASCII command-line values."""
    has_validation_split = "val" in stats.example_counts
    data = {
        "root_dir": _escape_interpolation(root_directory),
        # PARSeq reads root_dir/train/train_dir, and makes root_dir absolute first.
        "train_dir": "." if has_validation_split else "${.root_dir}",
        "normalize_unicode": False,
        "remove_whitespace": False,
    }
    # The default val_check_interval of 1,000 batches raises an error for a smaller dataset.
    trainer = {"accelerator": "auto", "devices": 1, "val_check_interval": 1.0}
    if not has_validation_split:
        trainer["limit_val_batches"] = 0
    model: ConfigDict = {"charset_test": "${.charset_train}"}
    if not fits_pretrained_parseq(stats):
        aspect_ratio = max(_PARSEQ_ASPECT_RATIO, stats.p95_aspect_ratio)
        model |= {
            "charset_train": _escape_interpolation(alphabet),
            "max_label_length": stats.max_label_length,
            "img_size": [_PARSEQ_HEIGHT_PIXELS, _PARSEQ_HEIGHT_PIXELS * aspect_ratio],
            "batch_size": max(1, _PARSEQ_BATCH_SIZE * _PARSEQ_ASPECT_RATIO // aspect_ratio),  # same pixels per batch
        }
    return {"model": model, "data": data, "trainer": trainer}
