"""Computes weights from their names, with the formula that produced the reference outputs in parity/."""

import json
import re
import zlib
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import save_file

PARITY_DIRECTORY = Path(__file__).with_name("parity")
_FIXED_WEIGHTS = {
    "padding_token": [[-0.4951, 0.8021, 0.3429, 0.5622, 0.5271, 0.5756, 0.7194, 0.6150]],
    "padding_token_threshold": 0.484982096850872,
}


def compute_weight(key, shape):
    if key in _FIXED_WEIGHTS:
        return np.array(_FIXED_WEIGHTS[key])
    key = re.sub(r"T5\.\w+\.embed_tokens", "T5.shared", key)
    noise = np.random.RandomState(zlib.crc32(key.encode())).standard_normal(shape)
    if len(shape) == 1:
        if key.endswith("running_var"):
            return 1 + 0.1 * abs(noise)
        return key.endswith("weight") + 0.1 * noise
    if key.endswith(("shared.weight", "sos.weight", "embedding.weight", "attention_bias.weight", "pos_embed")):
        return 0.5 * noise
    if key.startswith(("Conv2d_", "Mixed_")):
        noise = 1.75 * (noise - noise.mean(axis=(1, 2, 3), keepdims=True))
    gains = {"t5_to_vae.weight": 32, ".q.weight": 1 / 4, "linear_query.weight": 1 / 16}
    return next((gain for suffix, gain in gains.items() if key.endswith(suffix)), 1) * noise / np.prod(shape[1:]) ** 0.5


def write_original_emuru(directory):
    """Write a checkpoint with the original key names, and a config that refers to code which must never run."""
    keys = json.loads((PARITY_DIRECTORY / "emuru.keys.json").read_bytes())["keys"]
    directory.mkdir(parents=True, exist_ok=True)
    tensors = {key: np.asarray(compute_weight(key, entry["shape"]), np.float32) for key, entry in keys.items()}
    save_file(tensors, directory / "model.safetensors")
    config = {"model_type": "emuru", "auto_map": {"AutoModel": "modeling_emuru.Emuru"}, "t5_name_or_path": "t5-large"}
    (directory / "config.json").write_text(json.dumps(config))
    (directory / "modeling_emuru.py").write_text("raise SystemExit('checkpoint code was executed')")
    return directory


def build_original_constant_components():
    """Return the three state dicts of the original Vietnamese model, including its unused keys."""
    keys = json.loads((PARITY_DIRECTORY / "constant.keys.json").read_bytes())
    return {
        component: {
            key: torch.from_numpy(compute_weight(key, entry["shape"])).float() if entry["shape"] else torch.tensor(0)
            for key, entry in keys[component].items()
        }
        for component in ("diffusion", "style_extractor", "text_encoder")
    }
