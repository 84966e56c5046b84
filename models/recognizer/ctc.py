"""CTC line recognizers. Letters and their marks are separate symbols, so rare combinations need no extra classes."""

import math
import unicodedata
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, combinations, groupby
from typing import NamedTuple, Self, cast, override

import numpy as np
import regex
import torch
from torch import Tensor, nn
from torch.nn import functional

from handwriting.image.forms import isolate_writing
from handwriting.image.normalization import deskew_and_scale, extract_ink, normalize_image
from handwriting.image.ops import HEIGHT, resize_to_height, to_grayscale, trim_sides
from handwriting.types import ImageArray, InkMask
from handwriting.unicode import clean_text, compose, decompose, fold_variants
from handwriting.utils.config import BaseConfig, Probability
from models.batching import group_by_size, stack_ink
from models.device import get_device
from models.recognizer.base import LabeledImage, Recognizer
from models.recognizer.convolutional import (
    FRAME_PIXELS,
    ConvolutionalNetwork,
    PackedLines,
    build_conv_block,
    pack_lines,
)

BLANK_ID = 0
_PREDICTION_BATCH_SIZE = 16
_CRNN_WIDTH_MULTIPLE = 32  # few distinct widths let the CPU kernels be reused
_CRNN_MARGIN_PIXELS = 6
_MAX_STRIP_WIDTHS = {"cpu": 2048, "cuda": 2**18}
_MARKED_LETTER = regex.compile(r"(\P{M}?)(\p{M}+)")


class CtcConfig(BaseConfig):
    """The stored config of both architectures."""

    symbols: str
    alphabet: str = ""  # the characters that a prediction may have; if empty, any that Unicode composes
    channels: tuple[int, int, int] = (48, 96, 128)
    hidden: int = 128
    layers: int = 2  # LSTMs, or dilated blocks
    dropout: Probability = 0
    height: int = 48
    levels: bool = False  # whether a CRNN's input is deskewed and scaled by its ink
    is_convolutional: bool = False


class CtcOutput(NamedTuple):
    """The scores of a batch of lines. Frames beyond a line's entry in `frame_counts` are padding."""

    log_probabilities: Tensor  # (frames, batch, symbols)
    frame_counts: list[int]


class CtcBatch(NamedTuple):
    """A training batch. The lengths are lists, because `ctc_loss` reads them on the host."""

    inputs: tuple[Tensor, ...]  # the arguments of the recognizer's `forward`
    frame_counts: list[int]
    targets: Tensor  # the concatenated symbol ids of all labels
    target_lengths: list[int]
    character_count: int


class Prediction(NamedTuple):
    """A transcription, and its probability per character (the geometric mean), which is 0 for an empty one."""

    text: str
    confidence: float


def collect_symbols(texts: Iterable[str]) -> str:
    """Return the sorted base letters and marks of `texts`, and the space."""
    return "".join(sorted(set(decompose("".join({character for text in texts for character in text}))) | {" "}))


class CtcRecognizer(Recognizer[CtcConfig]):
    """The symbol table, loss and decoding of both architectures. Instantiating it returns the subclass for `config`."""

    model_type = "reader"
    config_type = CtcConfig

    def __new__(cls, config: CtcConfig | None = None) -> Self:
        """Select the subclass. `copy` and `pickle` call this on a subclass, without `config`."""
        if config is None:
            return super().__new__(cls)
        return cast(Self, object.__new__(ConvolutionalRecognizer if config.is_convolutional else CrnnRecognizer))

    def __init__(self, config: CtcConfig) -> None:
        super().__init__(config)
        self.symbol_ids = {symbol: index for index, symbol in enumerate(config.symbols, BLANK_ID + 1)}

    @property
    @override
    def vocabulary(self) -> list[str]:
        return ["blank", *self.config.symbols]

    @property
    def frame_width(self) -> float:
        """The width of an output frame, in the pixels of a normalized line."""
        return FRAME_PIXELS * HEIGHT / self.config.height

    def supports_character(self, character: str) -> bool:
        """Return whether the base and all marks of `character` are symbols of this model."""
        return all(symbol in self.symbol_ids for symbol in decompose(fold_variants(character)))

    @override
    def can_fit_label(self, ink_mask: InkMask, text: str) -> bool:
        # CTC needs a frame for each symbol, and a blank between repeated symbols.
        min_frame_count = sum(2 * len(list(run)) - 1 for _, run in groupby(decompose(text)))
        return int(ink_mask.shape[1]) // FRAME_PIXELS >= min_frame_count

    def _build_batch(self, inputs: tuple[Tensor, ...], frame_counts: list[int], texts: Sequence[str]) -> CtcBatch:
        labels = [[self.symbol_ids[symbol] for symbol in decompose(text)] for text in texts]
        targets = torch.tensor(list(chain(*labels)), dtype=torch.long)
        return CtcBatch(inputs, frame_counts, targets, list(map(len, labels)), sum(map(len, texts)))

    def _compute_line_losses(self, log_probabilities: Tensor, batch: CtcBatch) -> Tensor:
        return functional.ctc_loss(
            log_probabilities,
            batch.targets.to(log_probabilities.device),
            torch.tensor(batch.frame_counts),
            torch.tensor(batch.target_lengths),
            reduction="none",
            zero_infinity=self.training,  # ignores lines that are too narrow for their label
        )

    @override
    def compute_losses(self, batch: CtcBatch) -> dict[str, Tensor]:
        return {"ctc": self._compute_line_losses(self(*batch.inputs), batch).sum() / batch.character_count}

    @abstractmethod
    def score(self, ink_masks: Sequence[InkMask]) -> CtcOutput:
        """Score preprocessed lines. In eval mode, a line's output does not depend on the other lines."""

    def score_normalized(self, ink_masks: Sequence[InkMask]) -> CtcOutput:
        """Score lines that are on the canonical canvas."""
        if self.config.height != HEIGHT:
            ink_masks = [resize_to_height(ink_mask, self.config.height) for ink_mask in ink_masks]
        return self.score(ink_masks)

    def _is_in_alphabet(self, character: str) -> bool:
        return character in self.config.alphabet if self.config.alphabet else not unicodedata.combining(character)

    def _compose_within_alphabet(self, match: regex.Match[str]) -> str:
        """Return the letter with as many of its predicted marks as the alphabet allows."""
        base, marks = match.groups()
        for count in range(len(marks), 0, -1):
            for subset in combinations(marks, count):
                letter = compose(base + "".join(subset))
                if all(map(self._is_in_alphabet, letter)):
                    return letter
        return str(base)

    def decode_symbols(self, ids: Iterable[int]) -> str:
        """Return the text of the non-blank symbol `ids`."""
        symbols = "".join(self.config.symbols[index - 1] for index in ids)
        return clean_text(_MARKED_LETTER.sub(self._compose_within_alphabet, symbols))

    def decode_greedily(self, output: CtcOutput) -> list[str]:
        """Return the text of each line's most likely path, with no language model."""
        paths = output.log_probabilities.argmax(-1).T.tolist()
        return [
            self.decode_symbols(index for index, _ in groupby(path[:frame_count]) if index != BLANK_ID)
            for path, frame_count in zip(paths, output.frame_counts, strict=True)
        ]

    @torch.inference_mode()
    def _decode_in_batches[Result](
        self, ink_masks: Sequence[InkMask], decode: Callable[[CtcOutput], list[Result]]
    ) -> list[Result]:
        results: dict[int, Result] = {}
        for indices in group_by_size([ink_mask.shape[1] for ink_mask in ink_masks], _PREDICTION_BATCH_SIZE):
            results.update(zip(indices, decode(self.score([ink_masks[index] for index in indices])), strict=True))
        return [results[index] for index in range(len(ink_masks))]

    def _decode_with_confidence(self, output: CtcOutput) -> list[Prediction]:
        texts = self.decode_greedily(output)
        losses = self._compute_line_losses(output.log_probabilities, self._build_batch((), output.frame_counts, texts))
        return [
            Prediction(text, math.exp(-loss / len(text)) if text else 0)
            for text, loss in zip(texts, losses.tolist(), strict=True)
        ]

    def predict_with_confidence(self, ink_masks: Sequence[InkMask]) -> list[Prediction]:
        """Transcribe preprocessed `ink_masks` by greedy decoding, and estimate the confidence of each text."""
        return self._decode_in_batches(ink_masks, self._decode_with_confidence)

    @override
    def predict(self, ink_masks: Sequence[InkMask]) -> list[str]:
        return self._decode_in_batches(ink_masks, self.decode_greedily)

    def extend_alphabet(self, characters: Iterable[str]) -> Self:
        """Return a copy that can also predict `characters`."""
        alphabet = "".join(sorted({*self.config.alphabet, *characters}))
        return self.copy_with_config(symbols=collect_symbols([self.config.symbols, alphabet]), alphabet=alphabet)


class ConvolutionalRecognizer(CtcRecognizer):
    """A fully convolutional recognizer of normalized lines, for real handwriting."""

    def __init__(self, config: CtcConfig) -> None:
        super().__init__(config)
        class_count = len(self.vocabulary)
        self.network = ConvolutionalNetwork(
            config.channels, 2 * config.hidden, config.layers, config.dropout, class_count
        )

    @override
    def forward(self, strip: Tensor, frame_mask: Tensor, frame_indices: Tensor) -> Tensor:
        """Return log-probabilities (frames, lines, symbols).

        Args:
            strip: The packed lines, (1, 1, 64, width).
            frame_mask: (strip frames,), 1 inside the lines and 0 in the gaps.
            frame_indices: (frames, lines), the index in the strip of each frame of each line.
        """
        frames: Tensor = self.network(strip, frame_mask)
        return frames.index_select(0, frame_indices.flatten()).view(*frame_indices.shape, -1)

    @override
    def preprocess(self, image: ImageArray) -> InkMask:
        return normalize_image(image).ink_mask

    @override
    def collate(self, examples: Sequence[LabeledImage]) -> CtcBatch:
        ink_masks, texts = zip(*examples, strict=True)
        [lines] = pack_lines(ink_masks, math.inf, torch.device("cpu"))
        return self.collate_packed(lines._replace(texts=texts))

    def collate_packed(self, lines: PackedLines) -> CtcBatch:
        """Return the batch for labeled lines that are already packed."""
        return self._build_batch(lines.build_inputs(), lines.frame_counts, lines.texts)

    @override
    def score(self, ink_masks: Sequence[InkMask]) -> CtcOutput:
        device = get_device(self)
        outputs, frame_counts = [], []
        for lines in pack_lines(ink_masks, _MAX_STRIP_WIDTHS[device.type], device):
            outputs.append(self(*lines.build_inputs()))
            frame_counts += lines.frame_counts
        padded = [functional.pad(output, (0, 0, 0, 0, 0, max(frame_counts) - len(output))) for output in outputs]
        return CtcOutput(torch.cat(padded, dim=1), frame_counts)


def _count_frames(ink_masks: Sequence[InkMask]) -> list[int]:
    return [math.ceil(ink_mask.shape[1] / FRAME_PIXELS) for ink_mask in ink_masks]


class CrnnRecognizer(CtcRecognizer):
    """A small CNN followed by bidirectional LSTMs, for evaluation and for verifying the word models."""

    def __init__(self, config: CtcConfig) -> None:
        super().__init__(config)
        first, second, third = config.channels
        width = 2 * config.hidden
        self.convolutions = nn.Sequential(
            build_conv_block(1, first, 8, stride=(4, FRAME_PIXELS), padding=2),
            build_conv_block(first, first),
            build_conv_block(first, second, stride=(2, 1)),
            build_conv_block(second, second),
            build_conv_block(second, third, stride=(2, 1)),
        ).to(memory_format=torch.channels_last)
        self.project = nn.Sequential(nn.Linear(third * math.ceil(config.height / 16), width), nn.LayerNorm(width))
        self.recurrent = nn.ModuleList(nn.LSTM(width, config.hidden, bidirectional=True) for _ in range(config.layers))
        self.dropout = nn.Dropout(config.dropout)
        self.classify = nn.Linear(width, len(self.vocabulary))

    @override
    def forward(self, images: Tensor) -> Tensor:
        """Return log-probabilities (frames, batch, symbols) for `images` (batch, 1, height, width) in [0, 1]."""
        features = self.convolutions(images)  # (batch, channels, rows, frames)
        sequence = self.project(features.permute(3, 0, 2, 1).flatten(2))
        for layer in self.recurrent:
            sequence = sequence + layer(self.dropout(sequence))[0]
        return functional.log_softmax(self.classify(sequence).float(), dim=-1)

    @override
    def preprocess(self, image: ImageArray) -> InkMask:
        height, margin = self.config.height, _CRNN_MARGIN_PIXELS
        gray = isolate_writing(to_grayscale(image))
        ink_mask = extract_ink(resize_to_height(gray, HEIGHT if self.config.levels else height))
        if not self.config.levels:
            return trim_sides(ink_mask, margin)
        return deskew_and_scale(trim_sides(np.pad(ink_mask, ((0, 0), (margin, margin))), margin), height)

    @override
    def collate(self, examples: Sequence[LabeledImage]) -> CtcBatch:
        ink_masks, texts = zip(*examples, strict=True)
        return self._build_batch((stack_ink(ink_masks, _CRNN_WIDTH_MULTIPLE),), _count_frames(ink_masks), texts)

    @override
    def score(self, ink_masks: Sequence[InkMask]) -> CtcOutput:
        # The backward LSTM starts in the padding, so only lines that are padded to the same width share a batch.
        indices_by_width = defaultdict(list)
        for index, ink_mask in enumerate(ink_masks):
            indices_by_width[math.ceil(ink_mask.shape[1] / _CRNN_WIDTH_MULTIPLE)].append(index)
        outputs: dict[int, Tensor] = {}
        for indices in indices_by_width.values():
            images = stack_ink([ink_masks[index] for index in indices], _CRNN_WIDTH_MULTIPLE, get_device(self))
            outputs.update(zip(indices, self(images).unbind(1), strict=True))
        padded = nn.utils.rnn.pad_sequence([outputs[index] for index in range(len(ink_masks))])
        return CtcOutput(padded, _count_frames(ink_masks))
