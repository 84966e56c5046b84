"""CONSTANT as published. It generates a word stretched to its word box: 64 pixels high, with a fixed letter width."""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple, Self, override

import numpy as np
import torch
from torch import Tensor

from handwriting.image.normalization import extract_ink
from handwriting.image.ops import HEIGHT, fill_height, find_ink_span, fit_to_canvas, resize, select_densest_window
from handwriting.pen.config import CAREFUL_PEN
from handwriting.pen.generator import Pen
from handwriting.types import InkMask, StyleReference
from models.checkpoint import find_original_constant_file, find_stable_diffusion_vae
from models.constant.config import ConstantConfig
from models.constant.conversion import copy_original_weights, read_original_weights
from models.constant.encoders import StyleOutput, stack_style_images
from models.constant.model import CODEBOOK_WEIGHT, Bucket, Conditions, Constant, ConstantNetwork
from models.constant.unet import CrossAttentionContext
from models.contrastive import compute_style_contrast
from models.device import get_device
from models.generator_model import TextRequest
from models.vae.model import COLUMN_PIXELS, LATENT_ROWS, DiffusersVae

REFERENCE_BATCH_SIZE = 16
_NEUTRAL_PEN_OVERRIDES = {
    "font_share": 0,
    "joined_share": 0,
    "slant": (0.1, 0.1),
    "letter_width": (1.15, 1.15),
    "unsteadiness": (0, 0),
}
_FALLBACK_LETTER = "M"  # determines the size of characters that the pen does not support
_EPSILON = 1e-7


class PaperBatch(NamedTuple):
    """A training batch of words, each with a reference by the same writer."""

    targets: Tensor  # (batch, 1, 64, width)
    target_views: Tensor  # the targets as inputs of the style encoder
    references: Tensor  # (batch, 1, 64, style width)
    token_ids: Tensor  # (batch, length, ids per token)
    token_mask: Tensor  # (batch, length)
    writers: Tensor  # (batch,) writer ids


class ReferenceEncoding(NamedTuple):
    """The state that all words of a line share."""

    tokens: Tensor  # (style tokens, width)
    summary: Tensor  # (width,)


@cache
def _get_neutral_pen() -> Pen:
    return Pen(CAREFUL_PEN.model_copy(update=_NEUTRAL_PEN_OVERRIDES))


def _find_bounding_box(ink_mask: InkMask) -> tuple[slice, slice]:
    return slice(*find_ink_span(ink_mask, axis=0)), slice(*find_ink_span(ink_mask, axis=1))


def resize_to_word_box(ink_mask: InkMask, width: int) -> InkMask:
    """Stretch a word to the full height and to `width` pixels."""
    return resize(fill_height(ink_mask), width, HEIGHT)


def restore_word_size(word_box: InkMask, text: str) -> InkMask:
    """Scale a generated word onto the canonical canvas, to the size and position at which the pen writes `text`."""
    pen = _get_neutral_pen()
    supported_text = "".join(letter if pen.supports_character(letter) else _FALLBACK_LETTER for letter in text)
    template = pen.render_on_canvas(supported_text, pen.sample_style(0), np.random.default_rng(0)).ink_mask
    ink_mask = extract_ink(255 - word_box)  # the original weights also generate the background
    result, target_box = np.zeros_like(template), _find_bounding_box(template)
    if (cropped := ink_mask[_find_bounding_box(ink_mask)]).size:
        height, width = template[target_box].shape
        result[target_box] = resize(cropped, width, height)
    return result


def compute_adaptive_weight(
    main_loss: Tensor, main_input: Tensor, auxiliary_loss: Tensor, auxiliary_inputs: Sequence[Tensor]
) -> Tensor:
    """Return the weight that scales the gradients of `auxiliary_loss` to match those of `main_loss`.

    The weight is std(d main_loss / d main_input) / std(d auxiliary_loss / d input), averaged over `auxiliary_inputs`.
    """
    [main_gradient] = torch.autograd.grad(main_loss, main_input, retain_graph=True)
    auxiliary_gradients = torch.autograd.grad(auxiliary_loss, auxiliary_inputs, retain_graph=True)
    ratios = [main_gradient.std() / (gradient.std() + _EPSILON) for gradient in auxiliary_gradients]
    return torch.stack(ratios).mean().float()


def compute_paper_losses(
    model: Constant[Any, Any], batch: PaperBatch, style: StyleOutput, conditions: Conditions
) -> dict[str, Tensor]:
    """Return the paper's four losses, without those whose weight is 0. `style` encodes `batch.references`."""
    config, network, vae = model.config, model.network, model.vae
    with torch.no_grad():
        latents = vae.sample(batch.targets)[0] * vae.scale if config.samples_posterior else vae.encode(batch.targets)
    keep_masks = torch.rand(2, len(latents), device=latents.device) >= config.condition_dropout
    denoised = model.training_scheduler.compute_loss(partial(network, conditions.apply_dropout(*keep_masks)), latents)
    losses = {"denoising": denoised.loss}

    def scale_loss(loss: Tensor, weight: float, main_input: Tensor, inputs: Sequence[Tensor]) -> Tensor:
        scale = compute_adaptive_weight(denoised.loss, main_input, loss, inputs) if config.balances_losses else 1
        return weight * scale * loss

    if config.codes:
        losses["codebook"] = CODEBOOK_WEIGHT * style.codebook_loss
    if weight := config.style_contrast_weight:
        summaries = style.summary, network.style_extractor(batch.target_views).summary
        loss = compute_style_contrast(*summaries, batch.writers)
        losses["style contrast"] = scale_loss(loss, weight, style.tokens, summaries)
    if weight := config.patch_contrast_weight:
        loss = network.patch_contrast(latents, denoised.clean_latents)
        losses["patch contrast"] = scale_loss(loss, weight, denoised.prediction, [denoised.clean_latents])
    return losses


class PaperConstant(Constant[StyleReference, ReferenceEncoding]):
    """Generates words from style tokens alone."""

    variant = "paper"

    def __init__(self, config: ConstantConfig) -> None:
        super().__init__(config)
        self.network = ConstantNetwork(config)

    @classmethod
    @override
    def load(cls, directory: Path) -> Self:
        if (path := find_original_constant_file(directory)) is None:
            return super().load(directory)
        config, tensors = read_original_weights(path)
        model = cls(config)
        copy_original_weights(model.network, tensors, path)
        assert isinstance(model.vae, DiffusersVae)
        model.vae.load_diffusers_weights(find_stable_diffusion_vae(path))
        return model.eval()

    def _build_conditions(
        self, tokens: Tensor, summary: Tensor, ids: Tensor, mask: Tensor, column_count: int
    ) -> Conditions:
        empty_layout_map = summary.new_zeros(len(ids), 0, LATENT_ROWS, column_count)
        return Conditions(CrossAttentionContext(tokens), self.network.encode_text(ids, mask), summary, empty_layout_map)

    @override
    def compute_losses(self, batch: PaperBatch) -> dict[str, Tensor]:
        style, column_count = self.network.style_extractor(batch.references), batch.targets.shape[-1] // COLUMN_PIXELS
        conditions = self._build_conditions(
            style.tokens, style.summary, batch.token_ids, batch.token_mask, column_count
        )
        return compute_paper_losses(self, batch, style, conditions)

    @override
    @torch.inference_mode()
    def encode_references(self, styles: Sequence[StyleReference]) -> list[ReferenceEncoding]:
        encodings: list[ReferenceEncoding] = []
        for batch in batched(styles, REFERENCE_BATCH_SIZE, strict=False):
            windows = [select_densest_window(fit_to_canvas(style.ink_mask)) for style in batch]
            output = self.network.style_extractor(stack_style_images(windows, self.config, get_device(self)))
            encodings += map(ReferenceEncoding, output.tokens, output.summary, strict=True)
        return encodings

    def build_padded_conditions(self, requests: Sequence[TextRequest[ReferenceEncoding]]) -> Conditions:
        """Return the conditions of all `requests` at the width of the longest. The model attends to the padding."""
        tokens = torch.stack([request.reference.tokens for request in requests])
        summary = torch.stack([request.reference.summary for request in requests])
        tokenizer = self.network.tokenizer
        ids, mask = tokenizer.pad([tokenizer.encode(request.text) for request in requests], summary.device)
        column_count = ids.shape[1] * self.config.letter_pixels // COLUMN_PIXELS
        return self._build_conditions(tokens, summary, ids, mask, column_count)

    @override
    def build_buckets(self, requests: Sequence[TextRequest[ReferenceEncoding]]) -> Iterator[Bucket]:
        for length in sorted({len(request.text) for request in requests}):
            rows = [row for row, request in enumerate(requests) if len(request.text) == length]
            conditions = self.build_padded_conditions([requests[row] for row in rows])
            yield Bucket(rows, conditions, [conditions.layout_map.shape[-1]] * len(rows))

    @override
    def generate(
        self, requests: Sequence[TextRequest[ReferenceEncoding]], steps: int | None = None
    ) -> list[InkMask | None]:
        pairs = zip(super().generate(requests, steps), requests, strict=True)
        return [None if word_box is None else restore_word_size(word_box, request.text) for word_box, request in pairs]
