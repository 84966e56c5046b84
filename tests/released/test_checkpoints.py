"""Opens checkpoints that version 0.2.0 wrote. `checkpoints/write_checkpoints.py` describes them."""

import json
import tarfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from handwriting.style.sampler import PenStyleSampler
from handwriting.types import LineRequest
from models.inference.loading import create_line_generator
from models.recognizer.ctc import CtcRecognizer
from models.registry import load_generator_model, load_metadata
from models.style_estimator.model import StyleEstimator
from models.train import train
from models.vae.auxiliary import AuxiliaryRecognizer, AuxiliaryWriterClassifier
from models.vae.model import Vae

GENERATOR_NAMES = ["emuru", "constant", "emuru-paper", "constant-paper"]
MODEL_CLASSES = {
    "emuru-vae": Vae,
    "reader": CtcRecognizer,
    "gauge": StyleEstimator,
    "emuru-htr": AuxiliaryRecognizer,
    "emuru-writer": AuxiliaryWriterClassifier,
}


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    directory = tmp_path_factory.mktemp("released")
    for path in Path(__file__).with_name("checkpoints").glob("*.tar.xz"):
        with tarfile.open(path) as archive:
            archive.extractall(directory / path.name.removesuffix(".tar.xz"))
    return directory


def load_model(directory):
    if directory.name in MODEL_CLASSES:
        return MODEL_CLASSES[directory.name].load(directory)
    return load_generator_model(directory.name.removesuffix("-paper"), directory)


def contains(actual, expected):
    """Return whether `actual` equals `expected`, apart from additional keys at any depth."""
    if isinstance(expected, dict):
        return all(key in actual and contains(actual[key], value) for key, value in expected.items())
    return actual == expected


@pytest.mark.parametrize("name", [*GENERATOR_NAMES, *MODEL_CLASSES])
def test_load_and_save_preserve_every_released_tensor_and_key(checkpoints, name, tmp_path):
    directories = tmp_path, checkpoints / name
    load_model(checkpoints / name).save(tmp_path)
    torch.testing.assert_close(*(load_file(path / "model.safetensors") for path in directories), atol=0, rtol=0)
    assert contains(*(json.loads((path / "config.json").read_bytes()) for path in directories))


@pytest.mark.parametrize("name", ["emuru", "constant"])
def test_released_generator_generates_with_released_recognizer(checkpoints, name, monkeypatch):
    model, recognizer = load_model(checkpoints / name), load_model(checkpoints / "reader")
    decode = model.vae.decode
    # Untrained weights fill the canvas, which would be rejected as clipped.
    monkeypatch.setattr(
        model.vae, "decode", lambda latents: decode(latents) * (torch.arange(8 * latents.shape[-1]) < 6)
    )
    request = LineRequest("Trần Phú “25”", 0, PenStyleSampler(lambda _: "một ngày", seed=0).sample_reference(0))
    [line] = create_line_generator(model, recognizer, confidence=None, attempts=1).generate([request]).lines
    assert [word.text for word in line.words] == ["Trần", "Phú", "“25”"]
    assert line.ink_mask.any()


@pytest.mark.integration
@pytest.mark.parametrize("name", ["emuru", "constant"])
def test_train_converts_released_generator_to_segments(checkpoints, name, tmp_path):
    train(f"{name} --init {checkpoints / name} --segments --steps 1 --batch-size 2 --out {tmp_path}".split())
    before, after = load_metadata(checkpoints / name, name), load_metadata(tmp_path, name)
    assert after.training.steps == before.training.steps + 1
    assert after.config["writer_width"]
    assert not after.config["habits"]
