"""CONSTANT's word variant, as in version 0.2.0: single upright words, conditioned on estimated style parameters."""

import zlib
from collections.abc import Iterator, Sequence
from itertools import batched
from typing import NamedTuple, override

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from handwriting.image.ops import REFERENCE_WIDTH, select_densest_window
from handwriting.pen.style import GLYPH_VARIANT_COUNT
from handwriting.style.transform import remove_style_transform
from handwriting.types import InkMask
from handwriting.utils.rng import create_rng
from models.constant.config import WIDTH_MULTIPLE, ConstantConfig
from models.constant.encoders import stack_style_images
from models.constant.layout_predictor import LAYOUT_NOISE, MAX_CHARACTER_COLUMNS, LayoutPredictor, compute_layout_widths
from models.constant.model import Bucket, Conditions, Constant, ConstantNetwork
from models.constant.paper import REFERENCE_BATCH_SIZE, PaperBatch, compute_paper_losses
from models.constant.unet import CrossAttentionContext
from models.device import get_device
from models.generator_model import RETRY_STYLE_DECAY, TextRequest, sample_noise
from models.style_estimator.model import EstimatedStyle, stack_style_parameters
from models.vae.model import COLUMN_PIXELS

_LAYOUT_WEIGHT = 0.3
_FORM_WEIGHT = 0.02
_FORM_GAIN = 4  # the form embeddings start at zero, and must reach the scale of the content tokens quickly
_MAX_WINDOWS = 6
_COLUMN_MULTIPLE = WIDTH_MULTIPLE // COLUMN_PIXELS
_MIN_BUCKET_SIZE = 12  # for fewer words, the overhead of a call exceeds the cost of padding


class WordBatch(NamedTuple):
    """A training batch."""

    words: PaperBatch
    layout: Tensor  # (batch, length, 3)
    form_ids: Tensor  # (batch, length, ids per token)
    style_parameters: Tensor  # (batch, parameters)


class ReferenceEncoding(NamedTuple):
    """The state that all words of a line share."""

    tokens: Tensor  # (style tokens, width)
    summary: Tensor  # (width,)
    style_parameters: Tensor
    seed: int  # selects the letter forms, so that they are consistent within a line


class _LetterForms(nn.Module):
    """Selects one of the pen's forms for each symbol, which the UNet alone would blend. Form 0 means unknown."""

    def __init__(self, vocabulary_size: int, width: int) -> None:
        super().__init__()
        self.shapes = nn.Embedding(vocabulary_size, GLYPH_VARIANT_COUNT * width)
        self.cues = nn.Embedding(vocabulary_size, GLYPH_VARIANT_COUNT * width)
        self.commonness = nn.Embedding(vocabulary_size, GLYPH_VARIANT_COUNT)
        for weight in self.parameters():
            nn.init.zeros_(weight)

    def embed(self, ids: Tensor, form_ids: Tensor) -> Tensor:
        """Map `ids` and `form_ids` (batch, length, ids per token) to (batch, length, width)."""
        embeddings: Tensor = self.shapes(ids).unflatten(3, (GLYPH_VARIANT_COUNT, -1))
        return _FORM_GAIN * embeddings.take_along_dim(form_ids[..., None, None], dim=3).sum(dim=(2, 3))

    def compute_logits(self, ids: Tensor, style: Tensor) -> Tensor:
        """Return (batch, length, ids per token, forms), given `style` (batch, width)."""
        keys = self.cues(ids).unflatten(3, (GLYPH_VARIANT_COUNT, -1))
        scores = torch.einsum("blifw,bw->blif", keys, style) / style.shape[1] ** 0.5
        return (_FORM_GAIN * self.commonness(ids) + scores).float()  # type: ignore[no-any-return]


class WordNetwork(ConstantNetwork):
    """A `ConstantNetwork` with a layout predictor, letter forms and style parameters."""

    def __init__(self, config: ConstantConfig) -> None:
        super().__init__(config)
        self.drafter = LayoutPredictor(config.context_width, config.draft_channels)
        self.forms = _LetterForms(self.tokenizer.vocabulary_size, config.context_width)
        self.from_habits = nn.Linear(len(config.habits), config.context_width)


def _select_windows(line: InkMask) -> list[InkMask]:
    """Return the densest window of `line`, and then evenly spaced ones."""
    max_start = line.shape[1] - REFERENCE_WIDTH
    starts = np.linspace(0, max_start, np.clip(1 + max_start // REFERENCE_WIDTH, 0, _MAX_WINDOWS - 1), dtype=int)
    return [select_densest_window(line), *(line[:, start : start + REFERENCE_WIDTH] for start in starts)]


def _sample_gumbel_noise(request: TextRequest[ReferenceEncoding], vocabulary_size: int) -> np.ndarray:
    # A retry samples new forms, because the reference's own may be the reason for the rejection.
    rng = request.rng if request.failure_count else create_rng(request.reference.seed, "forms")
    return rng.gumbel(size=(vocabulary_size, GLYPH_VARIANT_COUNT))


class WordConstant(Constant[EstimatedStyle, ReferenceEncoding]):
    """Generates words from style tokens and style parameters."""

    variant = "word"
    network: WordNetwork

    def __init__(self, config: ConstantConfig) -> None:
        super().__init__(config)
        self.network = WordNetwork(config)

    @override
    def compute_losses(self, batch: WordBatch) -> dict[str, Tensor]:
        network, ids, mask = self.network, batch.words.token_ids, batch.words.token_mask
        style = network.style_extractor(batch.words.references)
        style_vector = style.summary + network.from_habits(batch.style_parameters)
        text = network.encode_text(ids, mask, network.forms.embed(ids, batch.form_ids))
        column_count = batch.words.targets.shape[-1] // COLUMN_PIXELS
        layout_map = network.drafter.render_layout_map(text.features, mask, style_vector, batch.layout, column_count)
        conditions = Conditions(CrossAttentionContext(style.tokens), text, style_vector, layout_map)
        predicted_layout = network.drafter.predict_layout(text.features, mask, style_vector)
        form_logits = network.forms.compute_logits(ids, style_vector)[mask].flatten(0, 1)
        return compute_paper_losses(self, batch.words, style, conditions) | {
            "layout": _LAYOUT_WEIGHT * functional.mse_loss(predicted_layout[mask], batch.layout[mask]),
            "forms": _FORM_WEIGHT * functional.cross_entropy(form_logits, batch.form_ids[mask].flatten()),
        }

    @override
    @torch.inference_mode()
    def encode_references(self, styles: Sequence[EstimatedStyle]) -> list[ReferenceEncoding]:
        config, device, encodings = self.config, get_device(self), []
        for batch in batched(styles, REFERENCE_BATCH_SIZE, strict=False):
            lines = [remove_style_transform(*style) for style in batch]
            vectors = stack_style_parameters([style.parameters for style in batch], config.habits).to(device)
            windows = list(map(_select_windows, lines))
            images = stack_style_images([window for group in windows for window in group], config, device)
            output = self.network.style_extractor(images)
            row_groups = torch.split(torch.arange(len(images)), list(map(len, windows)))
            for line, vector, rows in zip(lines, config.habit_emphasis * vectors, row_groups, strict=True):
                summary, seed = output.summary[rows].mean(dim=0), zlib.crc32(line.tobytes())
                encodings.append(ReferenceEncoding(output.tokens[rows[0]], summary, vector, seed))
        return encodings

    @override
    def build_buckets(self, requests: Sequence[TextRequest[ReferenceEncoding]]) -> Iterator[Bucket]:
        network, tokenizer, device = self.network, self.network.tokenizer, get_device(self)
        tokens = torch.stack([request.reference.tokens for request in requests])
        vectors = [
            request.reference.style_parameters * RETRY_STYLE_DECAY**request.failure_count for request in requests
        ]
        style = torch.stack([request.reference.summary for request in requests]) + network.from_habits(
            torch.stack(vectors)
        )
        ids, mask = tokenizer.pad([tokenizer.encode(request.text) for request in requests], device)
        noise = np.stack([_sample_gumbel_noise(request, tokenizer.vocabulary_size) for request in requests])
        form_noise = torch.from_numpy(noise).to(style)[torch.arange(len(ids), device=device)[:, None, None], ids]
        form_ids = (network.forms.compute_logits(ids, style) + form_noise).argmax(dim=3)
        text = network.encode_text(ids, mask, network.forms.embed(ids, form_ids)).features
        layout = network.drafter.predict_layout(text, mask, style).clamp(0, MAX_CHARACTER_COLUMNS)
        layout = layout * (1 + LAYOUT_NOISE * sample_noise(requests, layout.shape[1:], device))
        column_counts = compute_layout_widths(layout, mask).ceil().long() + 1
        for rows in column_counts.argsort(stable=True).tensor_split(min(3, max(1, len(ids) // _MIN_BUCKET_SIZE))):
            width = -(-int(column_counts[rows].max()) // _COLUMN_MULTIPLE) * _COLUMN_MULTIPLE
            layout_map = network.drafter.render_layout_map(text[rows], mask[rows], style[rows], layout[rows], width)
            contexts = CrossAttentionContext(tokens[rows]), CrossAttentionContext(text[rows], mask[rows])
            yield Bucket(rows.tolist(), Conditions(*contexts, style[rows], layout_map), column_counts[rows].tolist())
