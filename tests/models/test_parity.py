"""Compares the paper variants with the outputs of the original implementations."""

import numpy as np
import torch

from models.constant.model import Conditions
from models.constant.paper import PaperConstant
from models.constant.schedulers import DiffusionScheduler
from models.constant.unet import CrossAttentionContext
from models.contrastive import compute_style_contrast
from models.emuru.paper import LineBatch, PaperEmuru
from tests.models.formula import PARITY_DIRECTORY
from tests.reference.emuru_decoding import decode_with_cache


def convert_to_coverage(images):
    return 1 - torch.from_numpy(images).reshape(-1, *images.shape[-3:]).permute(0, 3, 1, 2) / 255


def assert_close(actual, expected, tolerance):
    np.testing.assert_allclose(actual.numpy(), expected, rtol=0, atol=tolerance)


@torch.no_grad()
def test_paper_emuru_matches_original_outputs(original_emuru, monkeypatch):
    expected = np.load(PARITY_DIRECTORY / "emuru.npz")
    model = PaperEmuru.load(original_emuru)
    network, texts = model.network, [(str(expected["style_text"]), str(expected["target_text"]))]
    ids, mask = network.tokenize(texts)
    assert ids[..., 0].tolist() == expected["token_ids"].tolist()
    conditions = network.encode_text(ids, mask)
    assert_close(conditions.text[..., :32], expected["encoder_states"], 1e-4)
    image = convert_to_coverage(expected["style_image"])
    mean, log_variance = model.vae.compute_posterior(image)
    assert_close(mean, expected["posterior_mean"], 2e-4)
    assert_close(log_variance, expected["posterior_logvar"], 2e-4)

    columns = mean[0, 0].T
    assert_close(network(ids, mask, columns[None, :-1]), expected["teacher_forced"], 2e-4)
    monkeypatch.setattr(torch, "randn_like", torch.zeros_like)  # the expected loss was computed without noise
    losses = model.compute_losses(LineBatch(image, torch.tensor([image.shape[-1]]), ids, mask))
    assert_close(losses["regression"], expected["teacher_forced_mse"], 2e-4)

    generated = decode_with_cache(model, texts, [columns], 24)
    assert_close(generated, expected["generated"], 2e-4)
    canvas = torch.cat([columns, generated[0]])
    assert_close(1 - 2 * model.vae.decode(canvas.T[None, None]), expected["decoded"], 1e-3)


@torch.no_grad()
def test_paper_constant_matches_original_outputs(original_constant):
    expected = np.load(PARITY_DIRECTORY / "constant.npz")
    model = PaperConstant.load(original_constant)
    network, encoder, reference = (
        model.network,
        model.network.style_extractor,
        convert_to_coverage(expected["style_image"]),
    )
    ids, mask = network.tokenizer.pad([network.tokenizer.encode(str(expected["text"]))])
    assert ids[..., 0].tolist() == expected["char_ids"].tolist()
    features, style, text = encoder.backbone(reference), encoder(reference), network.encode_text(ids, mask)
    assert_close(features, expected["backbone_features"], 1e-4)
    assert (
        encoder.codebook.find_nearest_codes(features)[1].flatten().tolist()
        == expected["code_indices"].flatten().tolist()
    )
    assert_close(style.tokens, expected["style_tokens"], 1e-4)
    assert_close(style.summary, expected["global_vector"], 1e-4)
    assert_close(text.features, expected["text_features"], 1e-4)

    noise = torch.from_numpy(expected["start_noise"])
    conditions = Conditions(CrossAttentionContext(style.tokens), text, style.summary, noise[:, :0])
    assert_close(network(conditions, noise, torch.tensor([499])), expected["unet_output"], 1e-4)
    assert (model.config.steps, model.config.solver) == (50, "first-order")
    assert_close(
        model.sample_latents(conditions, noise, DiffusionScheduler(4, "first-order")), expected["final_latent"], 0.05
    )

    references, targets = (
        encoder.train()(convert_to_coverage(expected[f"loss_{name}_images"])) for name in ("style", "target")
    )
    assert_close(references.summary, expected["loss_style_global"], 1e-3)
    assert_close(targets.summary, expected["loss_target_global"], 1e-3)
    assert_close(references.codebook_loss, expected["loss_codebook"], 5e-5)
    assert_close(
        compute_style_contrast(references.summary, targets.summary, torch.arange(3)), expected["loss_sce"], 5e-5
    )
    pair = torch.from_numpy(expected["sce_pair"])
    assert_close(compute_style_contrast(*pair, torch.arange(4)), expected["sce_pair_loss"], 5e-5)
