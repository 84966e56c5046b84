"""Pins the images and losses of each generator variant, on tiny models whose weights are computed from their names.

After an intended change, record new values with `python -m tests.golden.test_model_outputs`.
"""

import json
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch.nn import functional

from handwriting.style.parameters import PARAMETER_RANGES, decode_style_parameters
from handwriting.types import StyleReference
from models.constant import training as constant_training
from models.data.examples import TrainingExample, WordImage
from models.emuru import training as emuru_training
from models.emuru import word_training
from models.generator_model import MAX_SEGMENT_LENGTH, SEGMENT_WIDTH, ReferenceLine, SegmentBatch, TextRequest
from models.registry import build_generator_model, get_generator_presets
from models.style_estimator.model import EstimatedStyle
from tests.models.formula import compute_weight
from tests.reference.emuru_decoding import decode_with_cache

GOLDEN_PATH = Path(__file__).with_name("model_outputs.json")
TEXTS = ("ba", "cầu", "đầu cá")
STYLE_PARAMETERS = decode_style_parameters(np.linspace(-0.5, 0.5, len(PARAMETER_RANGES)), tuple(PARAMETER_RANGES))

COMMON = {"alphabet": " abcuáđầ", "vae": {"architecture": "compact", "channels": 4, "widths": (8, 8)}}
WORD = {"habits": ("stroke_width", "ascender", "tail")}
SEGMENT = {"writer_width": 32, "guides_style": True}
EMURU = COMMON | {"width": 32, "feed_forward": 32, "heads": 2, "head_width": 8}
EMURU |= {"encoder_layers": 1, "decoder_layers": 2}
COMPACT_EMURU = EMURU | {"tokens": "parts", "separate_reference": True, "alignment_weight": 0.1}
COMPACT_EMURU |= {"flow_width": 16, "guidance": 2}
CONSTANT = COMMON | {"style_backbone": "compact", "context_width": 16, "content_layers": 1, "codes": 8}
CONSTANT |= {"unet_channels": (32, 32), "patch_width": 8, "steps": 3}
COMPACT_CONSTANT = CONSTANT | {"tokens": "parts", "style_fill": "repeat", "revives_codes": True, "masks_padding": True}
COMPACT_CONSTANT |= {"full_size_attention": False, "process": "flow", "guidance": 2, "guidance_rescale": 0}
COMPACT_CONSTANT |= {"samples_posterior": False, "balances_losses": False, "draft_channels": 4}
CONFIGS = {
    "emuru paper": EMURU | {"vae": {"architecture": "emuru", "channels": 1}},
    "emuru word": COMPACT_EMURU | WORD | {"text_dropout": 0.3},
    "emuru segment": COMPACT_EMURU | SEGMENT,
    "constant paper": CONSTANT,
    "constant word": COMPACT_CONSTANT | WORD | {"style_width": 160, "guides_style": False, "habit_emphasis": 1.2},
    "constant segment": COMPACT_CONSTANT | SEGMENT | {"style_width": SEGMENT_WIDTH},
}
# Added to the computed weights, so that every text is several columns wide.
WEIGHT_OFFSETS = {"network.t5_to_end.bias": -2.5, "network.drafter.plan_layers.3.bias": 1.5}


@cache
@torch.inference_mode(mode=False)
def build_model(name):
    model_type = name.split()[0]
    preset, _ = get_generator_presets(model_type)["paper"]
    model = build_generator_model(model_type, type(preset).model_validate(CONFIGS[name]))
    for key, parameter in model.named_parameters():
        parameter.data.copy_(torch.from_numpy(compute_weight(key, parameter.shape) + WEIGHT_OFFSETS.get(key, 0)))
    return model.eval()


def render_wave(width, phase):
    """Return an ink mask (64, width) of one wavy stroke."""
    rows, columns = np.mgrid[:64, :width]
    distances = np.abs(rows - 34 - 12 * np.sin(columns / (4 + phase) + phase))
    return (255 * np.clip(3 - distances, 0, 1)).astype(np.uint8)


def summarize(values):
    """Return the width of `values` (height, width), then their means in a grid of 4 by 4 cells."""
    means = functional.adaptive_avg_pool2d(torch.as_tensor(values).float()[None], 4)
    return [values.shape[1], *means.flatten().tolist()]


def encode_reference(model, variant):
    ink_mask = render_wave(96 if variant == "paper" else 400, 1)
    styles = {
        "segment": ReferenceLine(ink_mask, "cá bầu", np.arange(6) * 50.0 + 20),
        "word": EstimatedStyle(ink_mask, STYLE_PARAMETERS),
        "paper": StyleReference("wave", ink_mask, "cá"),
    }
    return model.encode_references([styles[variant]])[0]


@torch.inference_mode()
def compute_outputs(name):
    model = build_model(name)
    reference = encode_reference(model, name.split()[1])
    if name == "emuru paper":  # untrained weights never satisfy its stopping criterion
        columns = decode_with_cache(model, [("cá", text) for text in TEXTS], [reference.mean] * len(TEXTS), 6)
        return [summarize(255 * model.vae.decode(row.T[None, None])[0, 0]) for row in columns]
    requests = [TextRequest(text, reference, np.random.default_rng(index), index) for index, text in enumerate(TEXTS)]
    return list(map(summarize, model.generate(requests)))


def build_segment_batch(model):
    def stack_waves(width, first_phase):
        return torch.from_numpy(np.stack([render_wave(width, first_phase + row) for row in range(3)]))[:, None] / 255

    characters = torch.tensor([[3, 2, 0, 0, 0, 0], [4, 8, 5, 0, 0, 0], [7, 8, 5, 1, 4, 6]])
    characters = functional.pad(characters, (0, MAX_SEGMENT_LENGTH - 6))
    frames = torch.arange(SEGMENT_WIDTH // 4).expand(3, -1)
    return SegmentBatch(
        targets=stack_waves(SEGMENT_WIDTH, 0),
        target_views=stack_waves(SEGMENT_WIDTH, 0.5),
        column_counts=torch.tensor([7, 10, 19]),
        characters=characters,
        centers=(torch.arange(MAX_SEGMENT_LENGTH) * 3 + 1.7) * (characters > 0),
        references=stack_waves(SEGMENT_WIDTH, 2),
        reference_characters=(frames % 5 == 0) * (1 + frames % len(model.config.alphabet)),
        writers=torch.arange(3),
    )


def build_batch(model, name):
    if name.endswith("segment"):
        return build_segment_batch(model)
    examples = []
    for index, text in enumerate(TEXTS):
        spans = np.arange(len(text))[:, None] * 16.0 + [2, 14]
        word = WordImage(text, render_wave(16 * len(text), index), spans, [[1, index]] * len(text))
        examples.append(TrainingExample([word], render_wave(160, index + 2), STYLE_PARAMETERS, index))
    if name == "emuru paper":
        words = [example.word_images[0] for example in examples]
        return emuru_training.collate_lines(model, [(word.ink_mask, word.text) for word in words])
    collate_functions = {
        "emuru word": word_training.collate_words,
        "constant word": constant_training.collate_words,
        "constant paper": constant_training.collate_word_boxes,
    }
    return collate_functions[name](model, examples)


def call_with_fixed_seed(function, *arguments, **keywords):
    torch.manual_seed(1)
    return function(*arguments, **keywords)


def compute_losses(name):
    """Return the losses with noise that depends on its shape only, so that the order of sampling may change."""
    model = build_model(name)
    batch = build_batch(model, name)
    with ExitStack() as stack:
        for sampler in ("rand", "randint", "randn_like", "randperm"):
            stack.enter_context(patch.object(torch, sampler, partial(call_with_fixed_seed, getattr(torch, sampler))))
        return {key: loss.item() for key, loss in model.compute_losses(batch).items()}


@pytest.fixture(scope="module")
def golden():
    return json.loads(GOLDEN_PATH.read_bytes())


@pytest.mark.parametrize("name", CONFIGS)
def test_generator_outputs_match_golden(golden, name):
    np.testing.assert_allclose(compute_outputs(name), golden[name]["outputs"], atol=0.25)


@pytest.mark.parametrize("name", CONFIGS)
def test_generator_losses_match_golden(golden, name):
    assert compute_losses(name) == pytest.approx(golden[name]["losses"], rel=1e-3)


if __name__ == "__main__":
    entries = {
        name: {"losses": compute_losses(name), "outputs": np.round(compute_outputs(name), 3).tolist()}
        for name in CONFIGS
    }
    lines = [f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items()]
    GOLDEN_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
