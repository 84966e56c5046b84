"""CONSTANT's losses, samplers and word boxes."""

import math
from copy import deepcopy
from itertools import islice, product

import numpy as np
import pytest
import torch
from torch.nn import functional

from handwriting.image.ops import BASELINE, find_ink_span
from models.checkpoint import get_bundled_checkpoint
from models.constant.config import ConstantConfig
from models.constant.encoders import Codebook
from models.constant.paper import compute_adaptive_weight, resize_to_word_box, restore_word_size
from models.constant.schedulers import DiffusionScheduler
from models.constant.training import collate_word_boxes, sample_word_examples
from models.contrastive import PatchContrast, compute_style_contrast
from models.registry import load_generator_model
from models.vae.model import COMPACT_VAE
from tests.models.generator_utils import STYLE, build_requests
from tests.reference.constant_sampling import FAST_STEP_COUNT, build_random_model, sample_baseline, sample_fused
from tests.torch_utils import DEVICES, build_task_config


@pytest.fixture(scope="module")
def paper_model():
    sizes = {"context_width": 64, "unet_channels": (32, 32), "steps": 3}
    return build_random_model(
        ConstantConfig(alphabet=build_task_config("paper").get_alphabet(), vae=COMPACT_VAE, **sizes)
    )


def compute_patch_loss_with_loops(mlps, target, prediction):
    total = 0
    for mlp, (size, stride) in zip(mlps, [(2, 1), (4, 2), (8, 4)], strict=True):
        positions = list(product(*(range(0, side - size + 1, stride) for side in target.shape[2:])))
        for pair in zip(target, prediction, strict=True):
            target_patches, predicted_patches = (
                [
                    functional.normalize(mlp(latent[:, y : y + size, x : x + size].flatten()), dim=0)
                    for y, x in positions
                ]
                for latent in pair
            )
            for queries, keys in ((target_patches, predicted_patches), (predicted_patches, target_patches)):
                for index, query in enumerate(queries):
                    weights = [torch.exp(query @ key.detach() / 0.07) for key in keys]
                    total = total - torch.log(weights[index] / sum(weights)) / len(positions) / len(target)
    return total / 9


def test_patch_contrast_matches_loop_implementation_in_value_and_gradient():
    torch.manual_seed(0)
    loss, target = PatchContrast(4, 16), torch.randn(2, 4, 8, 12)
    prediction = (target + torch.randn_like(target)).requires_grad_()
    actual, expected = loss(target, prediction), compute_patch_loss_with_loops(loss.mlps, target, prediction)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(value, prediction)[0] for value in (actual, expected)))


def test_style_contrast_excludes_same_writer_from_negatives():
    vectors = torch.tensor([[1.0, 0], [1, 0]])
    assert compute_style_contrast(vectors, vectors, torch.tensor([0, 1])) == pytest.approx(math.log(2))
    assert compute_style_contrast(vectors, vectors, torch.tensor([7, 7])) == 0


def test_adaptive_weight_matches_gradient_scales():
    values = torch.randn(50, requires_grad=True)
    weight = compute_adaptive_weight(values.square().sum(), values, 40 * values.square().sum(), [values])
    assert weight == pytest.approx(1 / 40)
    assert not weight.requires_grad


def test_codebook_counts_usage_only_in_training():
    codebook = Codebook(code_count=8, channels=8, revives_codes=False)
    codebook.embedding.weight.data = torch.eye(8)
    features = torch.eye(8)[:4].T.reshape(1, 8, 1, 4)
    codebook.eval()(features.flip(1))
    codebook.train()(features)
    assert codebook.pop_usage_metrics() == pytest.approx({"codes used": 4, "perplexity": 4})
    assert codebook.pop_usage_metrics()["codes used"] == 0


def test_paper_losses_give_every_parameter_a_gradient(paper_model, pen):
    model, text_sampler = (
        deepcopy(paper_model).train(),
        build_task_config("paper").build_text_sampler(pen.supports_character),
    )
    examples = list(islice(sample_word_examples(pen, text_sampler, [], np.random.default_rng(0)), 3, 5))
    losses = model.compute_losses(collate_word_boxes(model, examples))
    assert list(losses) == ["denoising", "codebook", "style contrast", "patch contrast"]
    sum(losses.values()).backward()
    weights = model.network.named_parameters()
    assert [name for name, weight in weights if weight.grad is None or not weight.grad.isfinite().all()] == []


@pytest.mark.parametrize("device", DEVICES)
def test_fused_sampler_matches_baseline_sampler(paper_model, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # its rounding varies with the batch
    model, words = deepcopy(paper_model).to(device), ["Việt", "ba"]
    with torch.inference_mode():
        actual, expected = sample_fused(model, words, STYLE), sample_baseline(model, words, STYLE)
    torch.testing.assert_close(actual, expected, atol=1e-3 * expected.std().item(), rtol=0)


def test_paper_constant_output_does_not_depend_on_batch(paper_model):
    [single] = paper_model.generate(build_requests(paper_model, ["ba"]))
    _, batched, _ = paper_model.generate(build_requests(paper_model, ["Nguyễn", "ba", "đi"]))
    assert single.any()
    np.testing.assert_allclose(single.astype(int), batched, atol=4)


def test_second_order_solver_is_more_accurate_at_few_steps():
    """For Gaussian latents, the optimal prediction and the exact solution are known."""
    alphas_cumprod, mean, std = torch.cumprod(1 - torch.linspace(1e-4, 0.02, 1000), 0), 0.5, 0.8

    def predict(noisy, timesteps):
        alpha = alphas_cumprod[int(timesteps[0])]
        return (1 - alpha).sqrt() * (noisy - alpha.sqrt() * mean) / (alpha * std**2 + 1 - alpha)

    noise = torch.randn(1, 4, 8, 16, generator=torch.Generator().manual_seed(0))
    first_order_error, second_order_error = (
        torch.dist(DiffusionScheduler(FAST_STEP_COUNT, solver).sample(predict, noise), mean + std * noise)
        for solver in ("first-order", "second-order")
    )
    assert second_order_error < 0.8 * first_order_error


@pytest.mark.parametrize("seed", range(3))
def test_restore_word_size_gives_common_baseline_and_natural_sizes(pen, seed):
    def measure_word(word):
        """Return the top, bottom and width of `word` after a round trip through its word box."""
        ink_mask = pen.render_on_canvas(word, pen.sample_style(seed), np.random.default_rng(seed)).ink_mask
        restored = restore_word_size(resize_to_word_box(ink_mask, 32 * len(word)), word)
        return *find_ink_span(restored, axis=0), restored.shape[1]

    short, ascending, descending, narrow = map(measure_word, ["mum", "hull", "gun", "ill"])
    assert [short[1], ascending[1], narrow[1]] == pytest.approx([BASELINE] * 3, abs=3)
    assert ascending[0] < short[0] - 6
    assert descending[1] > short[1] + 6
    assert narrow[2] < 0.7 * short[2]


@pytest.mark.parametrize("device", DEVICES)
def test_bfloat16_output_correlates_with_float32(device):
    model = load_generator_model("constant", get_bundled_checkpoint("constant")).to(device)
    float32_images = model.generate(build_requests(model, ["ba", "Nguyễn"]))
    model.uses_bfloat16 = True
    for expected, actual in zip(float32_images, model.generate(build_requests(model, ["ba", "Nguyễn"])), strict=True):
        assert np.corrcoef(expected.flatten(), actual.flatten())[0, 1] > 0.9
