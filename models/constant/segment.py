"""CONSTANT's segment variant: the paper's network with a layout predictor and a writer encoder."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple, override

import torch
from torch import Tensor, nn
from torch.nn import functional

from models.constant.config import ConstantConfig
from models.constant.encoders import stack_style_images
from models.constant.layout_predictor import (
    LAYOUT_NOISE,
    MAX_CHARACTER_COLUMNS,
    LayoutPredictor,
    compute_layout_widths,
    compute_target_layout,
)
from models.constant.model import CODEBOOK_WEIGHT, Bucket, Conditions, Constant, ConstantNetwork
from models.constant.unet import CrossAttentionContext
from models.contrastive import compute_style_contrast
from models.device import compile_in_training, get_device
from models.generator_model import (
    MAX_SEGMENT_LENGTH,
    SEGMENT_WIDTH,
    ReferenceLine,
    SegmentBatch,
    TextRequest,
    encode_texts,
    sample_noise,
)
from models.vae.model import COLUMN_PIXELS
from models.writer_encoder import EMBEDDING_SIZE, WriterEncoder, WriterEncoding

_CANVAS_COLUMNS = SEGMENT_WIDTH // COLUMN_PIXELS
_LAYOUT_WEIGHT = 0.1
_WRITER_CONTRAST_WEIGHT = 0.01
_PATCH_CONTRAST_ROWS = 8  # the loss is quadratic in the patch count, so it uses only the first rows of a batch


class ReferenceEncoding(NamedTuple):
    """The state that all segments of a line share."""

    tokens: Tensor  # (style tokens, width)
    summary: Tensor  # (width,)
    writer: WriterEncoding


class SegmentNetwork(ConstantNetwork):
    """A `ConstantNetwork` with a layout predictor and a writer encoder."""

    character_tokens: Tensor  # (1 + characters, ids per token): padding, and then the alphabet

    def __init__(self, config: ConstantConfig) -> None:
        super().__init__(config)
        self.drafter = LayoutPredictor(config.context_width, config.draft_channels)  # the name is stored in checkpoints
        self.writer_encoder = WriterEncoder(config.alphabet, config.writer_width, config.context_width)
        self.from_writer = nn.Linear(EMBEDDING_SIZE, config.context_width)
        self.register_buffer("character_tokens", self.tokenizer.build_character_table(), persistent=False)


@compile_in_training
def _predict(network: SegmentNetwork, conditions: tuple[Tensor, ...], noisy: Tensor, timesteps: Tensor) -> Tensor:
    """Run `network`. The contexts are built here, so that their mutable caches are not inputs of the compiled graph."""
    style, text, mask, style_vector, layout_map = conditions
    contexts = CrossAttentionContext(style), CrossAttentionContext(text, mask)
    return network.forward(Conditions(*contexts, style_vector, layout_map), noisy, timesteps)


class SegmentConstant(Constant[ReferenceLine, ReferenceEncoding]):
    """Generates segments from style tokens, a writer embedding and letter exemplars."""

    variant = "segment"
    network: SegmentNetwork

    def __init__(self, config: ConstantConfig) -> None:
        super().__init__(config)
        self.network = SegmentNetwork(config)

    @override
    def compute_losses(self, batch: SegmentBatch) -> dict[str, Tensor]:
        config, network = self.config, self.network
        writer = network.writer_encoder.encode_batch(batch)
        with torch.no_grad():
            latents = self.vae.encode(batch.targets)
        style = network.style_extractor(batch.references[..., : config.style_width])
        keeps_style, keeps_text = writer.keeps_style[:, None, None], writer.keeps_text[:, None, None]
        style_vector = (style.summary + network.from_writer(writer.embeddings)) * keeps_style[:, 0]
        mask = batch.characters > 0
        text = network.encode_text(network.character_tokens[batch.characters], mask, writer.exemplars).features
        layout = compute_target_layout(batch.centers, mask, batch.column_counts)
        layout_map = network.drafter.render_layout_map(text, mask, style_vector, layout, latents.shape[-1])
        conditions = (
            style.tokens * keeps_style,
            text * keeps_text,
            mask,
            style_vector,
            layout_map * keeps_text[..., None],
        )
        denoised = self.training_scheduler.compute_loss(partial(_predict, network, conditions), latents)
        predicted_layout = network.drafter.predict_layout(text, mask, style_vector)
        layout_errors = functional.smooth_l1_loss(predicted_layout, layout, reduction="none", beta=2)
        losses = {
            "denoising": denoised.loss,
            "layout": _LAYOUT_WEIGHT * (layout_errors.mean(dim=2) * mask).sum() / mask.sum(),
            "writer contrast": _WRITER_CONTRAST_WEIGHT * writer.contrast_loss,
        }
        if config.codes:
            losses["codebook"] = CODEBOOK_WEIGHT * style.codebook_loss
        if weight := config.style_contrast_weight:
            summaries = style.summary, network.style_extractor(batch.target_views).summary
            losses["style contrast"] = weight * compute_style_contrast(*summaries, batch.writers)
        if weight := config.patch_contrast_weight:
            rows = slice(_PATCH_CONTRAST_ROWS)
            losses["patch contrast"] = weight * network.patch_contrast(latents[rows], denoised.clean_latents[rows])
        return losses

    @override
    @torch.inference_mode()
    def encode_references(self, lines: Sequence[ReferenceLine]) -> list[ReferenceEncoding]:
        network, encodings = self.network, []
        for line in lines:
            style = network.style_extractor(stack_style_images([line.ink_mask], self.config, get_device(self)))
            writer = network.writer_encoder.encode_line(line)
            encodings.append(ReferenceEncoding(style.tokens[0], style.summary[0], writer))
        return encodings

    @override
    def build_buckets(self, requests: Sequence[TextRequest[ReferenceEncoding]]) -> Iterator[Bucket]:
        """Yield one bucket at the canvas width of training, because the UNet normalizes over the whole canvas."""
        network, device = self.network, get_device(self)
        characters = encode_texts([request.text for request in requests], self.config.alphabet, device)
        writers, mask = [request.reference.writer for request in requests], characters > 0
        rngs, strengths = [request.rng for request in requests], [request.style_strength for request in requests]
        exemplars = network.writer_encoder.sample_exemplars(writers, characters, rngs, strengths)
        text = network.encode_text(network.character_tokens[characters], mask, exemplars)
        style_vector = torch.stack([request.reference.summary for request in requests])
        style_vector = style_vector + network.from_writer(torch.stack([writer.embedding for writer in writers]))
        layout = network.drafter.predict_layout(text.features, mask, style_vector).clamp(-1, MAX_CHARACTER_COLUMNS)
        layout[:, 1:, 0] = 0  # as in training, only the first character has a gap
        noise = sample_noise(requests, (MAX_SEGMENT_LENGTH, 3), device)[:, : layout.shape[1]]
        layout = layout * (1 + LAYOUT_NOISE * noise)
        widths = compute_layout_widths(layout, mask).clamp(min=1)
        column_counts = widths.round().clamp(2, _CANVAS_COLUMNS)
        layout = layout * (column_counts / widths)[:, None, None]
        layout_map = network.drafter.render_layout_map(text.features, mask, style_vector, layout, _CANVAS_COLUMNS)
        style = CrossAttentionContext(torch.stack([request.reference.tokens for request in requests]))
        conditions = Conditions(style, text, style_vector, layout_map)
        yield Bucket(list(range(len(requests))), conditions, column_counts.long().tolist())
