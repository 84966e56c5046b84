"""The Emuru paper's VAE training: the VAE learns to remove backgrounds, guided by two frozen auxiliary models."""

from collections.abc import Sequence
from itertools import islice, pairwise
from pathlib import Path
from typing import NamedTuple, Self, override

import torch
from diffusers.models.autoencoders.vae import Encoder
from diffusers.models.resnet import ResnetBlock2D
from torch import Tensor, nn
from torch.nn import functional

from handwriting.pen.fonts import list_font_files
from handwriting.utils.config import BaseConfig
from handwriting.utils.errors import UserError
from handwriting.utils.rng import create_rng
from models.base import Model
from models.batching import pad_rows, stack_ink
from models.data.font_lines import FontLine, FontLineConfig
from models.optimization import OptimizationConfig
from models.training.task import Task, TaskConfig
from models.vae.model import EMURU_VAE, Vae, VaeConfig
from models.vae.training import render_reconstructions

_OPTIMIZATION_CONFIG = OptimizationConfig(batch_size=8, learning_rate=1e-4, use_muon=False, weight_decay=0)
_FONT_LINE_CONFIG = FontLineConfig(word_count_range=(2, 5), width=768, rarity_exponent=0.5)
_PAD_ID = 0
_START_ID = 1
_END_ID = 2
_RECOGNIZER_WIDTH = 128
_CLASSIFIER_CHANNELS = (16, 32, 64, 128, 128, 256)
_CLASSIFIER_STRIDES = ((4, 4), (4, 4), (2, 4), (1, 2))


def _stack_clean_pixels(lines: Sequence[FontLine]) -> Tensor:
    """Return the lines without backgrounds, (batch, 1, 64, width), with ink at -1 and paper at 1."""
    return 1 - 2 * stack_ink([line.ink_mask for line in lines], 1)


def _encode_positions(count: int, device: torch.device) -> Tensor:
    """Return sinusoidal position encodings, (count, width)."""
    exponents = torch.arange(0, _RECOGNIZER_WIDTH, 2, device=device) / _RECOGNIZER_WIDTH
    angles = torch.arange(count, device=device)[:, None] / 10000**exponents
    return torch.stack([angles.sin(), angles.cos()], dim=2).flatten(1)


class AuxiliaryRecognizerConfig(BaseConfig):
    """The stored config of an `emuru-htr` checkpoint."""

    alphabet: str


class AuxiliaryRecognizer(Model[AuxiliaryRecognizerConfig]):
    """A Transformer text recognizer, whose loss keeps the VAE's reconstructions legible."""

    model_type = "emuru-htr"
    config_type = AuxiliaryRecognizerConfig

    def __init__(self, config: AuxiliaryRecognizerConfig) -> None:
        super().__init__(config)
        width = _RECOGNIZER_WIDTH
        self._token_ids = {token: index for index, token in enumerate(self.vocabulary)}
        self.encoder = Encoder(
            1, width, ("DownEncoderBlock2D",) * 4, (16, 32, 64, 128), 2, norm_num_groups=16, double_z=False
        )
        self.project = nn.Conv2d(width, width, 1)
        # Per-channel weights of the row and column position encodings.
        self.gates = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 2 * width), nn.Sigmoid())
        self.embedding = nn.Embedding(len(self._token_ids), width)
        layer = nn.TransformerEncoderLayer(width, 1, 2048, batch_first=True)
        encoder = nn.TransformerEncoder(layer, 2, nn.LayerNorm(width), enable_nested_tensor=False)
        self.transformer = nn.Transformer(width, 1, num_decoder_layers=4, custom_encoder=encoder, batch_first=True)
        self.classify = nn.Linear(width, len(self._token_ids))

    @property
    @override
    def vocabulary(self) -> list[str]:
        return ["padding", "start", "end", *self.config.alphabet]

    @override
    def forward(self, pixels: Tensor, input_ids: Tensor) -> Tensor:
        """Return logits (batch, tokens, vocabulary) for `pixels` (batch, 1, 64, width) in [-1, 1] and `input_ids`."""
        device, token_count = pixels.device, input_ids.shape[1]
        features = self.project(self.encoder(pixels)).permute(0, 2, 3, 1)  # (batch, rows, columns, width)
        row_gate, column_gate = self.gates(features.mean(dim=(1, 2), keepdim=True)).chunk(2, dim=3)
        features = features + row_gate * _encode_positions(features.shape[1], device)[:, None]
        features = features + column_gate * _encode_positions(features.shape[2], device)
        states = self.transformer(
            features.flatten(1, 2),
            self.embedding(input_ids) + _encode_positions(token_count, device),
            tgt_mask=nn.Transformer.generate_square_subsequent_mask(token_count, device),
            tgt_is_causal=True,
        )
        logits: Tensor = self.classify(states)
        return logits.float()

    def collate(self, lines: Sequence[FontLine]) -> tuple[Tensor, Tensor]:
        """Return the clean pixels of `lines`, and their token ids (batch, tokens) with start and end tokens."""
        rows = [torch.tensor([_START_ID, *map(self._token_ids.__getitem__, line.text), _END_ID]) for line in lines]
        return _stack_clean_pixels(lines), pad_rows(rows, _PAD_ID)

    def compute_text_loss(self, pixels: Tensor, token_ids: Tensor, corruption_rate: float) -> Tensor:
        """Return the teacher-forced cross-entropy. Each input token is replaced at random with `corruption_rate`."""
        input_ids = token_ids[:, :-1]
        is_replaced = (torch.rand(input_ids.shape, device=pixels.device) < corruption_rate) & (input_ids > _END_ID)
        input_ids = torch.where(
            is_replaced, torch.randint_like(input_ids, _END_ID + 1, len(self._token_ids)), input_ids
        )
        logits = self(pixels, input_ids).mT
        return functional.cross_entropy(logits, token_ids[:, 1:], ignore_index=_PAD_ID, label_smoothing=0.4)

    @override
    def compute_losses(self, batch: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
        return {"text": self.compute_text_loss(*batch, corruption_rate=0.1)}


class AuxiliaryWriterClassifierConfig(BaseConfig):
    """The stored config of an `emuru-writer` checkpoint."""

    fonts: tuple[str, ...]  # file names


class AuxiliaryWriterClassifier(Model[AuxiliaryWriterClassifierConfig]):
    """A font classifier, whose loss makes the VAE preserve each font's style."""

    model_type = "emuru-writer"
    config_type = AuxiliaryWriterClassifierConfig

    def __init__(self, config: AuxiliaryWriterClassifierConfig) -> None:
        super().__init__(config)
        self.stem = nn.Conv2d(1, _CLASSIFIER_CHANNELS[0], 3, padding=1)
        self.blocks = nn.ModuleList(
            ResnetBlock2D(in_channels=inputs, out_channels=outputs, dropout=0.1, temb_channels=None, groups=16)
            for inputs, outputs in pairwise(_CLASSIFIER_CHANNELS)
        )
        self.shrink = nn.ModuleList(
            nn.Conv2d(channels, channels, stride, stride)
            for channels, stride in zip(_CLASSIFIER_CHANNELS[1:], _CLASSIFIER_STRIDES, strict=False)
        ).append(nn.Identity())
        self.classify = nn.Sequential(nn.Linear(256, 256), nn.LeakyReLU(), nn.Linear(256, len(config.fonts)))

    @override
    def forward(self, pixels: Tensor) -> Tensor:
        """Return logits (batch, fonts) for `pixels` (batch, 1, 64, width) in [-1, 1]."""
        features = self.stem(pixels)
        for block, downsample in zip(self.blocks, self.shrink, strict=True):
            features = downsample(block(features, None))
        logits: Tensor = self.classify(features.mean(dim=(2, 3)))
        return logits.float()

    def collate(self, lines: Sequence[FontLine]) -> tuple[Tensor, Tensor]:
        """Return the clean pixels of `lines`, and their font indices."""
        return _stack_clean_pixels(lines), torch.tensor([line.font_index for line in lines])

    @override
    def compute_losses(self, batch: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
        pixels, font_indices = batch
        return {"writer": functional.cross_entropy(self(pixels), font_indices)}


class _VaeBatch(NamedTuple):
    inverted_images: Tensor  # (batch, 3, 64, width) in [0, 1], with backgrounds
    clean_pixels: Tensor
    token_ids: Tensor
    font_indices: Tensor


class VaeWithAuxiliaryLosses(Model[VaeConfig]):
    """Trains `vae` against a frozen recognizer and writer classifier. Its checkpoint contains only the VAE."""

    model_type = "emuru-vae"

    def __init__(self, vae: Vae, recognizer: AuxiliaryRecognizer, writer_classifier: AuxiliaryWriterClassifier) -> None:
        super().__init__(vae.config)
        self.vae = vae
        self.history = vae.history
        self.recognizer = recognizer.requires_grad_(requires_grad=False)
        self.writer_classifier = writer_classifier.requires_grad_(requires_grad=False)

    @override
    def train(self, mode: bool = True) -> Self:
        super().train(mode=False)
        self.vae.train(mode)
        return self

    def collate(self, lines: Sequence[FontLine]) -> _VaeBatch:
        """Return the VAE's inputs and the targets of all three losses."""
        inverted_images = stack_ink([255 - line.image for line in lines], 1)
        font_indices = torch.tensor([line.font_index for line in lines])
        return _VaeBatch(inverted_images, *self.recognizer.collate(lines), font_indices)

    @override
    def compute_losses(self, batch: _VaeBatch) -> dict[str, Tensor]:
        latents, _, divergence = self.vae.sample(batch.inverted_images)
        pixels = self.vae.network.decode(latents).sample.float()
        return {
            "reconstruction": (pixels - batch.clean_pixels).abs().mean(),
            "kl": 1e-6 * divergence / len(pixels),
            "text": 0.3 * self.recognizer.compute_text_loss(pixels, batch.token_ids, corruption_rate=0.3),
            "writer": 0.005 * functional.cross_entropy(self.writer_classifier(pixels), batch.font_indices),
        }

    @override
    def save(self, directory: Path, *, quantize: bool = False) -> None:
        self.vae.history = self.history
        self.vae.save(directory, quantize=quantize)


def _list_font_names(config: TaskConfig) -> tuple[str, ...]:
    return tuple(path.name for path in list_font_files(config.pen.fonts))


def build_auxiliary_recognizer_task(config: TaskConfig) -> Task:
    """Return the task of `models.train emuru-htr`."""
    config.check_no_real_lines("emuru-htr")
    if config.init_checkpoint:
        model = AuxiliaryRecognizer.load(config.init_checkpoint)
    else:
        model = AuxiliaryRecognizer(AuxiliaryRecognizerConfig(alphabet=""))
    model = model.copy_with_config(alphabet=config.get_alphabet(model.config.alphabet))
    sampler = config.build_font_line_sampler(_FONT_LINE_CONFIG)
    return Task(model, _OPTIMIZATION_CONFIG, sampler.iterate_lines, collate=model.collate)


def build_writer_classifier_task(config: TaskConfig) -> Task:
    """Return the task of `models.train emuru-writer`."""
    config.check_no_real_lines("emuru-writer")
    font_names = _list_font_names(config)
    if config.init_checkpoint:
        model = AuxiliaryWriterClassifier.load(config.init_checkpoint)
    else:
        model = AuxiliaryWriterClassifier(AuxiliaryWriterClassifierConfig(fonts=font_names))
    if model.config.fonts != font_names:
        raise UserError(f"{config.init_checkpoint}: was trained on other fonts; use the same --fonts, or omit --init")
    sampler = config.build_font_line_sampler(_FONT_LINE_CONFIG)
    return Task(model, _OPTIMIZATION_CONFIG, sampler.iterate_lines, collate=model.collate)


def build_paper_vae_task(config: TaskConfig) -> Task:
    """Return the task of `models.train emuru-vae --preset paper`."""
    config.check_no_real_lines("the paper's VAE")
    vae = Vae.load(config.init_checkpoint) if config.init_checkpoint else Vae.from_config(EMURU_VAE)
    recognizer = AuxiliaryRecognizer.load(config.component_checkpoints["emuru-htr"])
    classifier = AuxiliaryWriterClassifier.load(config.component_checkpoints["emuru-writer"])
    if classifier.config.fonts != _list_font_names(config) or not config.characters <= set(recognizer.config.alphabet):
        raise UserError("--htr, --writer-id: trained on other fonts or text; use the same --fonts and --recipe")
    sampler = config.build_font_line_sampler(_FONT_LINE_CONFIG)
    sample_inputs = [255 - line.image for line in islice(sampler.iterate_lines(create_rng(0, "samples")), 3)]
    model = VaeWithAuxiliaryLosses(vae, recognizer, classifier)
    return Task(
        model,
        _OPTIMIZATION_CONFIG,
        sampler.iterate_lines,
        render_samples=lambda: render_reconstructions(vae, sample_inputs),
        collate=model.collate,
    )
