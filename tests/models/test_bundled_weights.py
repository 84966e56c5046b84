"""The generators' bundled checkpoints."""

import numpy as np
import pytest
import torch

from handwriting.pen.generator import Pen
from handwriting.style.sampler import PenStyleSampler
from handwriting.types import LineRequest, StyleReference
from models.checkpoint import get_bundled_checkpoint
from models.config import ReadBackConfig
from models.inference.loading import load_line_generator
from pipeline.job import fetch_checkpoints
from tests.torch_utils import DEVICES, build_segment_model
from tests.utils import LEGIBLE_PEN, SENTENCES, build_recipe


def load_bundled_generator(name, device="cpu"):
    return load_line_generator(name, get_bundled_checkpoint(name), ReadBackConfig(), torch.device(device))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["emuru", "constant"])
def test_bundled_generator_passes_verification_for_most_lines(name, device):
    styles = PenStyleSampler(lambda _: "một ngày", seed=0)
    requests = [LineRequest(text, seed, styles.sample_reference(seed)) for seed, text in enumerate(SENTENCES * 2)]
    generator = load_bundled_generator(name, device)
    lines, stats = generator.generate(requests)
    assert sum(line is not None for line in lines) >= 8
    assert stats.rejected.total() < 0.6 * stats.attempted
    assert not generator.supports_text("Москва")


@pytest.mark.parametrize("name", ["emuru", "constant"])
def test_bundled_generator_follows_stroke_width_of_reference(name):
    generator = load_bundled_generator(name)

    def measure_ink_per_column(stroke_width):
        pen = Pen(LEGIBLE_PEN.model_copy(update={"stroke_width": (stroke_width, stroke_width)}))
        references = [pen.render_line("một ngày đẹp trời ở quê nhà", seed).ink_mask for seed in range(6)]
        requests = [LineRequest("hôm nay", 0, StyleReference("", ink_mask, "")) for ink_mask in references]
        return np.mean([line.ink_mask.sum(axis=0).mean() for line in generator.generate(requests).lines if line])

    assert measure_ink_per_column(0.18) > 1.1 * measure_ink_per_column(0.11)


@pytest.mark.parametrize("name", ["reader", "recognizer", "gauge", "emuru-vae", "emuru", "constant"])
def test_bundled_checkpoint_is_small_and_has_model_card(name):
    assert (get_bundled_checkpoint(name) / "model.safetensors").stat().st_size <= 8_000_000
    assert "models.train" in (get_bundled_checkpoint(name) / "README.md").read_text(encoding="utf-8")


def test_default_verifier_depends_on_generator_variant(tmp_path):
    build_segment_model("emuru").save(tmp_path)
    recipes = [build_recipe(), build_recipe(f"generators.emuru.checkpoint={tmp_path}")]
    expected = [get_bundled_checkpoint("reader"), get_bundled_checkpoint("recognizer")]
    assert [fetch_checkpoints(recipe)["reader"] for recipe in recipes] == expected
