"""Encodes the style of a reference line as one writer embedding, and as an exemplar for each target character.

An exemplar is the reference's feature vector at a position that shows the same letter or mark. It conveys the letter's
shape, for which the embedding alone is too coarse.
"""

from collections.abc import Sequence
from typing import NamedTuple, override

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from handwriting.image.ops import HEIGHT, repeat_to_width
from models.batching import pad_rows, stack_ink
from models.contrastive import compute_style_contrast
from models.device import compile_in_training, get_device
from models.generator_model import ReferenceLine, SegmentBatch, encode_characters
from models.tokenizer import Tokenizer

FRAME_WIDTH = 4  # pixels per feature vector
EMBEDDING_SIZE = 128
_WIDTH_MULTIPLE = 256  # few distinct widths let the CPU kernels be reused
_CONTRAST_TEMPERATURE = 0.12
_EMBEDDING_NOISE = 0.15
_EXEMPLAR_DROPOUT = 0.1
_ALL_EXEMPLARS_DROPOUT = 0.08
# Probabilities of three mutually exclusive events.
_STYLE_DROPOUT = 0.05
_TEXT_DROPOUT = 0.04
_JOINT_DROPOUT = 0.07


class WriterEncoding(NamedTuple):
    """The encoding of one reference line."""

    embedding: Tensor  # (EMBEDDING_SIZE,)
    features: Tensor  # (reference characters, width)
    characters: Tensor  # (reference characters,)


class StyleConditions(NamedTuple):
    """The style inputs of a training batch, after condition dropout."""

    embeddings: Tensor  # (batch, EMBEDDING_SIZE)
    exemplars: Tensor  # (batch, characters, output width)
    keeps_style: Tensor  # (batch,)
    keeps_text: Tensor  # (batch,)
    contrast_loss: Tensor


class WriterEncoder(nn.Module):
    """A CNN over the reference line. Characters are the ids of `encode_characters` in `alphabet`."""

    symbols: Tensor  # (1 + characters, 3): the ids of each character's base and marks, or 0

    def __init__(self, alphabet: str, width: int, output_width: int) -> None:
        super().__init__()
        self._alphabet = alphabet
        self.register_buffer("symbols", Tokenizer("parts", alphabet).build_character_table(), persistent=False)
        channels = width // 8, width // 4, 3 * width // 8
        convolutions = [
            nn.Conv2d(1, channels[0], 2 * FRAME_WIDTH, FRAME_WIDTH, FRAME_WIDTH // 2),
            nn.Conv2d(channels[0], channels[1], 3, (2, 1), 1),
            nn.Conv2d(channels[1], channels[2], 3, (2, 1), 1),
            nn.Conv2d(channels[2], channels[2], 3, 1, 1),
            nn.Conv2d(channels[2], width, (HEIGHT // 16, 5), padding=(0, 4), dilation=(1, 2)),
        ]
        for convolution in convolutions:
            nn.init.kaiming_normal_(convolution.weight)
        self.backbone = nn.Sequential(*(layer for conv in convolutions for layer in (nn.SiLU(), conv)))[1:]
        self.backbone.to(memory_format=torch.channels_last)
        self.norm = nn.LayerNorm(width)
        self.frame_mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.SiLU())
        self.to_embedding = nn.Sequential(nn.LayerNorm(2 * width), nn.Linear(2 * width, EMBEDDING_SIZE))
        self.contrast_head = nn.Linear(EMBEDDING_SIZE, EMBEDDING_SIZE // 2)
        self.to_exemplar = nn.Linear(3 * (width + 2), output_width)

    @override
    @compile_in_training
    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Map `images` (batch, 1, 64, pixels) to features (batch, frames, width) and embeddings (batch, size)."""
        features = self.norm(self.backbone(images.contiguous(memory_format=torch.channels_last))[:, :, 0].mT)
        embeddings = self.to_embedding(self.frame_mlp(features).mean(dim=1)).float()
        return features, functional.layer_norm(embeddings, (EMBEDDING_SIZE,))

    def _select_exemplars(
        self, features: Tensor, frame_characters: Tensor, characters: Tensor, noise: Tensor, keep_mask: Tensor
    ) -> Tensor:
        """Return exemplars (batch, characters, output width), which are zero where `keep_mask` is false.

        `frame_characters` (batch, frames) labels `features`. For the base and each mark of `characters`, a frame with
        the same character is preferred to any other with that symbol. `noise` (batch, frames) in [0, 1) breaks ties.
        """
        symbols, frame_symbols = self.symbols[characters][..., None], self.symbols[frame_characters][:, None, None]
        matches = (symbols[..., None] == frame_symbols).any(dim=4) & (symbols > 0)  # (batch, characters, 3, frames)
        is_same = (characters[..., None] == frame_characters[:, None])[:, :, None]
        scores, frames = (matches * (1 + is_same + noise[:, None, None])).max(dim=3)
        has_match = (scores >= 1) & keep_mask[..., None]
        selected = features.take_along_dim(frames.flatten(1)[..., None], dim=1).view(*frames.shape, -1)
        flags = torch.stack([has_match, scores >= 2], dim=3).to(selected.dtype)
        exemplars: Tensor = self.to_exemplar((torch.cat([selected, flags], dim=3) * has_match[..., None]).flatten(2))
        return exemplars * has_match.any(dim=2, keepdim=True)

    def encode_batch(self, batch: SegmentBatch) -> StyleConditions:
        """Encode the references of `batch`. Style and text are dropped at random, for classifier-free guidance."""
        (features, embeddings), (_, target_embeddings) = self(batch.references), self(batch.target_views)
        first, second = map(self.contrast_head, (embeddings, target_embeddings))
        contrast_loss = compute_style_contrast(first, second, batch.writers, temperature=_CONTRAST_TEMPERATURE)
        uniform, exemplar_uniform = torch.rand(2, len(embeddings), device=embeddings.device)
        keeps_style = uniform >= _STYLE_DROPOUT + _JOINT_DROPOUT
        keeps_text = (uniform < _STYLE_DROPOUT) | (uniform >= _STYLE_DROPOUT + _JOINT_DROPOUT + _TEXT_DROPOUT)
        keep_mask = (keeps_style & keeps_text & (exemplar_uniform >= _ALL_EXEMPLARS_DROPOUT))[:, None]
        keep_mask = keep_mask & (torch.rand(batch.characters.shape, device=keep_mask.device) >= _EXEMPLAR_DROPOUT)
        noise = torch.rand(batch.reference_characters.shape, device=keep_mask.device)
        exemplars = self._select_exemplars(features, batch.reference_characters, batch.characters, noise, keep_mask)
        embeddings = (embeddings + _EMBEDDING_NOISE * torch.randn_like(embeddings)) * keeps_style[:, None]
        return StyleConditions(embeddings, exemplars, keeps_style, keeps_text, contrast_loss)

    def encode_line(self, line: ReferenceLine) -> WriterEncoding:
        """Encode one reference for inference."""
        device = get_device(self)
        ink_mask = repeat_to_width(line.ink_mask, -(-line.ink_mask.shape[1] // _WIDTH_MULTIPLE) * _WIDTH_MULTIPLE)
        [features], [embedding] = self(stack_ink([ink_mask], 1, device).to(self.norm.weight.dtype))
        # A leading padding entry keeps the tensors non-empty when `line.text` is empty.
        frames = np.pad(line.centers // FRAME_WIDTH, (1, 0)).astype(np.int64).clip(max=len(features) - 1)
        characters = torch.from_numpy(np.pad(encode_characters(line.text, self._alphabet).astype(np.int64), (1, 0)))
        return WriterEncoding(embedding, features[torch.from_numpy(frames).to(device)], characters.to(device))

    def sample_exemplars(
        self,
        writers: Sequence[WriterEncoding],
        characters: Tensor,
        rngs: Sequence[np.random.Generator],
        keep_rates: Sequence[float],
    ) -> Tensor:
        """Return exemplars (batch, characters, output width). Each row keeps a fraction `keep_rates[row]` of them."""
        noise, keep_rows, lengths = [], [], characters.count_nonzero(1).tolist()
        for writer, rng, keep_rate, length in zip(writers, rngs, keep_rates, lengths, strict=True):
            noise.append(torch.from_numpy(rng.random(len(writer.characters), np.float32)))
            keep_rows.append(torch.from_numpy(rng.random(length) < keep_rate))
        return self._select_exemplars(
            pad_rows([writer.features for writer in writers]),
            pad_rows([writer.characters for writer in writers]),
            characters,
            pad_rows(noise).to(characters.device),
            functional.pad(pad_rows(keep_rows), (0, characters.shape[1] - max(lengths))).to(characters.device),
        )
