"""Maps model types, configs and checkpoints to model classes.

Classes are imported on demand: each generator needs a large library that the other does not, and the command line
reads metadata before it loads torch.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from models.checkpoint import (
    CONFIG_FILE,
    CheckpointMetadata,
    TrainingHistory,
    find_original_constant_file,
    read_config_file,
)

if TYPE_CHECKING:
    from models.generator_model import AnyGeneratorModel, GeneratorConfig, Presets
    from models.recognizer.base import Recognizer

# The class of each variant, by model type. `models.generator_model` describes the variants.
GENERATOR_CLASSES = {
    "emuru": {
        "segment": "models.emuru.segment:SegmentEmuru",
        "word": "models.emuru.word:WordEmuru",
        "paper": "models.emuru.paper:PaperEmuru",
    },
    "constant": {
        "segment": "models.constant.segment:SegmentConstant",
        "word": "models.constant.word:WordConstant",
        "paper": "models.constant.paper:PaperConstant",
    },
}


def load_metadata(checkpoint: Path, model_type: str) -> CheckpointMetadata:
    """Return the metadata of `checkpoint`, in this project's format or an original one, without building the model."""
    if model_type == "constant" and (path := find_original_constant_file(checkpoint)):
        from models.constant.conversion import read_original_weights  # only torch can read this file

        config = read_original_weights(path)[0].model_dump()
        return CheckpointMetadata(kind=model_type, config=config, training=TrainingHistory(), is_original_format=True)
    return read_config_file(checkpoint, model_type)


def _get_generator_class(model_type: str, config: Mapping[str, Any]) -> type[AnyGeneratorModel]:
    # Only a segment model has a writer encoder, and only a word model has style parameters ("habits").
    variant = "segment" if config.get("writer_width") else "word" if config.get("habits") else "paper"
    model_class: type[AnyGeneratorModel] = resolve_name(GENERATOR_CLASSES[model_type][variant])
    return model_class


def get_generator_presets(model_type: str) -> Presets:
    """Return the model and optimization configs of each preset of "emuru" or "constant"."""
    return _get_generator_class(model_type, {}).presets


def build_generator_model(model_type: str, config: GeneratorConfig) -> AnyGeneratorModel:
    """Build an untrained "emuru" or "constant" model of the variant that `config` describes."""
    return _get_generator_class(model_type, dict(config))(config)


def load_generator_model(model_type: str, checkpoint: Path) -> AnyGeneratorModel:
    """Load the "emuru" or "constant" model in `checkpoint`, whichever variant it is."""
    return _get_generator_class(model_type, load_metadata(checkpoint, model_type).config).load(checkpoint)


def _is_trocr(directory: Path) -> bool:
    try:
        return bool(json.loads((directory / CONFIG_FILE).read_bytes())["model_type"] == "vision-encoder-decoder")
    except OSError, ValueError, LookupError, TypeError:
        return False  # loading it as a CTC recognizer reports the error


def load_recognizer(directory: Path, device: str) -> Recognizer:
    """Load the CTC or TrOCR recognizer in `directory` onto `device`, which is "auto", "cpu" or "cuda"."""
    from models.device import choose_device

    if _is_trocr(directory):
        from models.recognizer.trocr import TrOcr

        return TrOcr.load(directory).to(choose_device(device))
    from models.recognizer.ctc import CtcRecognizer

    return CtcRecognizer.load(directory).to(choose_device(device))
