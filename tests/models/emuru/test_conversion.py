"""Loading the checkpoint that Emuru's authors published."""

import shutil

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

from handwriting.utils.errors import UserError
from models.registry import load_generator_model
from models.scribe import Scribe
from tests.models.generator_utils import STYLE


@pytest.fixture
def tensors(original_emuru):
    return load_file(original_emuru / "model.safetensors")


@pytest.fixture
def load_tensors(original_emuru, tmp_path):
    def save_and_load(tensors):
        shutil.copy(original_emuru / "config.json", tmp_path)
        save_file(tensors, tmp_path / "model.safetensors")
        return load_generator_model("emuru", tmp_path)

    return save_and_load


def test_load_ties_embedding_stored_under_one_alias(tensors, load_tensors):
    del tensors["T5.shared.weight"], tensors["T5.encoder.embed_tokens.weight"]
    t5 = load_tensors(tensors).network.T5
    assert t5.shared.weight is t5.encoder.embed_tokens.weight


def test_load_accepts_one_dimensional_threshold(tensors, load_tensors):
    network = load_tensors(tensors | {"padding_token_threshold": torch.tensor([0.25])}).network
    assert network.padding_token_threshold.item() == 0.25


def test_load_reports_mismatched_keys(tensors, load_tensors):
    tensors["query_emb.bias"] = tensors.pop("vae_to_t5.bias")
    tensors["sos.weight"] = torch.zeros(2, 1024)
    message = r"missing: vae_to_t5.bias; unexpected: query_emb.bias; wrong shape: sos.weight"
    with pytest.raises(UserError, match=message):
        load_tensors(tensors)


def test_scribe_loads_hub_id_and_rejects_vietnamese(original_emuru, tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--some-lab--emuru", "a" * 40
    shutil.copytree(original_emuru, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="cannot write ệ; change the text, use the bundled weights"):
        Scribe(checkpoint="some-lab/emuru").write("Việt", 255 - STYLE.ink_mask)
