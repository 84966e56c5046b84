"""Emuru as published: it continues a labeled reference line by regression, until it generates blank columns."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple, Self, override

import torch
from torch import Tensor
from torch.nn import functional

from handwriting.image.ops import fill_height, pad_to_multiple
from handwriting.types import InkMask, StyleReference
from models.batching import build_length_mask, convert_to_ink_mask, pad_rows, stack_ink
from models.checkpoint import WEIGHTS_FILE, read_config_file
from models.device import get_device
from models.emuru.config import EmuruConfig
from models.emuru.conversion import assign_original_weights, read_original_weights
from models.emuru.decoding import IncrementalDecoder, generate_columns
from models.emuru.model import Emuru, convert_to_columns
from models.emuru.network import END_CHARACTER, Conditions, EmuruNetwork
from models.generator_model import TextRequest, sample_noise
from models.vae.model import COLUMN_PIXELS

BLANK_RUN_LENGTH = 10  # in the paper, this many consecutive blank columns end a line
_TRAILING_BLANK_COLUMNS = 2  # kept in the output, because a faint last stroke can be classified as blank
_MAX_COLUMNS_PER_LETTER = 8
# Fractions of the ink columns that the text is expected to take.
_COMPLETE_INK_FRACTION = 0.8
_MIN_INK_FRACTION = 0.35
_MAX_INK_FRACTION = 2.5
_MIN_POSTERIOR_STD = 0.05  # half of the training noise; a retry must differ even where the posterior is narrow
_BYT5_END_ID = 1


class LineBatch(NamedTuple):
    """A training batch of whole lines."""

    images: Tensor  # (batch, 3, 64, width) as 1 - RGB, padded on the right
    widths: Tensor  # (batch,) in pixels
    token_ids: Tensor  # (batch, tokens, ids per token)
    token_mask: Tensor  # (batch, tokens)


class ReferenceEncoding(NamedTuple):
    """A labeled reference line. Each request samples its own prefix from the posterior."""

    text: str
    mean: Tensor  # (columns, column size)
    std: Tensor


class BlankClassifier(NamedTuple):
    """Classifies a column as blank if its cosine similarity to `token` (1, column size) exceeds `threshold`."""

    token: Tensor
    threshold: Tensor

    def __call__(self, columns: Tensor) -> Tensor:
        """Return whether each of `columns` (count, column size) is blank."""
        return functional.cosine_similarity(columns.float(), self.token.float()) > self.threshold.float()

    @classmethod
    def fit(cls, columns: Tensor, is_blank: Tensor) -> Self:
        """Use the mean of the blank `columns`, and the threshold with the lowest balanced error rate."""
        token = columns[is_blank].mean(dim=0, keepdim=True)
        similarities, order = functional.cosine_similarity(columns, token).sort()
        labels = is_blank[order]
        errors = labels.cumsum(0) / labels.sum() - (~labels).cumsum(0) / (~labels).sum()
        best_index = int(errors[:-1].argmin())
        return cls(token, similarities[best_index : best_index + 2].mean())


def _estimate_limits(style_text: str, text: str, blank_flags: list[bool]) -> tuple[float, float, float]:
    """Return the expected ink columns, blank run threshold and step limit of `text`, from the reference's columns."""
    runs = [(is_blank, len(list(run))) for is_blank, run in groupby(blank_flags)]
    widest_gap = max((length for is_blank, length in runs[1:-1] if is_blank), default=0)  # excludes the margins
    columns_per_letter = blank_flags.count(False) / max(1, len(style_text.replace(" ", "")))
    ink_columns = min(max(columns_per_letter, 0.5), _MAX_COLUMNS_PER_LETTER) * len(text.replace(" ", ""))
    run_threshold = max(BLANK_RUN_LENGTH, 1.5 * widest_gap + 2)
    max_steps = _MAX_INK_FRACTION * ink_columns + len(text.split()) * max(widest_gap, 4) + 2 * run_threshold
    return ink_columns, run_threshold, max_steps


class BlankRunCriterion:
    """The paper's stopping criterion, adapted to the gap widths and the ink per letter of each reference."""

    def __init__(self, is_blank: BlankClassifier, texts: Sequence[tuple[str, str]], prefixes: Sequence[Tensor]) -> None:
        """Take pairs of reference text and target text, and each reference's columns."""
        self._is_blank, device = is_blank, prefixes[0].device
        limits = [
            _estimate_limits(*pair, is_blank(prefix).tolist()) for pair, prefix in zip(texts, prefixes, strict=True)
        ]
        self._expected_ink_counts, self._run_thresholds, self._step_limits = torch.tensor(limits, device=device).T
        self._run_lengths, self._ink_counts = torch.zeros(2, len(texts), device=device)
        self.max_steps = max(int(step_limit) for _, _, step_limit in limits) + 1

    def update(self, step: int, rows: Tensor, states: Tensor, columns: Tensor) -> Tensor:
        """Implement `StoppingCriterion`."""
        is_blank = self._is_blank(columns)
        self._run_lengths[rows] = run_lengths = torch.where(is_blank, self._run_lengths[rows] + 1, 0)
        self._ink_counts[rows] = ink_counts = self._ink_counts[rows] + ~is_blank
        expected = self._expected_ink_counts[rows]
        # While much of the expected ink is missing, a long blank run is more likely a gap than the end.
        run_thresholds = self._run_thresholds[rows] * torch.where(ink_counts < _COMPLETE_INK_FRACTION * expected, 2, 1)
        has_ended = run_lengths >= run_thresholds
        has_failed = torch.where(has_ended, ink_counts < _MIN_INK_FRACTION * expected, step >= self._step_limits[rows])
        lengths = step + 1 + _TRAILING_BLANK_COLUMNS - run_lengths.long()
        return torch.where(has_failed, -1, torch.where(has_ended, lengths, 0))


class PaperNetwork(EmuruNetwork):
    """A T5 whose encoder receives the reference's text followed by the target text."""

    # The parameters of the `BlankClassifier` for this model's VAE.
    padding_token: Tensor
    padding_token_threshold: Tensor

    def __init__(self, config: EmuruConfig) -> None:
        super().__init__(config)
        self.register_buffer("padding_token", torch.ones(1, self.column_size))
        self.register_buffer("padding_token_threshold", torch.ones(()))

    def tokenize(self, texts: Sequence[tuple[str, str]], device: torch.device | str = "cpu") -> tuple[Tensor, Tensor]:
        """Return the ids and attention mask for pairs of reference text, which may be empty, and target text."""
        joined_texts = (f"{style_text} {text}" if style_text else text for style_text, text in texts)
        rows = [self.tokenizer.encode(text + END_CHARACTER) for text in joined_texts]
        for ids in rows:
            ids[-1] = _BYT5_END_ID
        return self.tokenizer.pad(rows, device)

    def encode_text(self, token_ids: Tensor, token_mask: Tensor) -> Conditions:
        """Encode the result of `tokenize`."""
        tokens = self.T5.shared(token_ids).sum(dim=2)
        text = self.T5.encoder(inputs_embeds=tokens, attention_mask=token_mask).last_hidden_state
        return Conditions(text, token_mask, text.new_zeros(len(text), 1, self.config.width))

    @override
    def forward(self, token_ids: Tensor, token_mask: Tensor, columns: Tensor) -> Tensor:
        """Predict (batch, steps + 1, column size): each of `columns` from its predecessors, and then the next one."""
        output = self.run_decoder(self.encode_text(token_ids, token_mask), self.embed_columns(columns))
        return self.regress_columns(output.last_hidden_state)


class PaperEmuru(Emuru[StyleReference, ReferenceEncoding]):
    """Generates at the reference's own scale, not on the canonical canvas."""

    variant = "paper"
    network: PaperNetwork

    def __init__(self, config: EmuruConfig) -> None:
        super().__init__(config)
        self.network = PaperNetwork(config)

    @classmethod
    @override
    def load(cls, directory: Path) -> Self:
        metadata = read_config_file(directory, cls.model_type)
        if not metadata.is_original_format:
            return super().load(directory)
        config, tensors = read_original_weights(directory / WEIGHTS_FILE, metadata.config["alphabet"])
        with torch.device("meta"):  # initializing 700 million parameters would take longer than loading them
            model = cls(config)
        assign_original_weights(model, tensors, directory / WEIGHTS_FILE)
        return model.eval()

    @property
    def blank_classifier(self) -> BlankClassifier:
        """The classifier of blank columns that is stored with the weights."""
        return BlankClassifier(self.network.padding_token, self.network.padding_token_threshold)

    @torch.no_grad()
    def encode_posteriors(self, images: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
        """Return the posterior mean and standard deviation (columns, column size) of each (channels, 64, width)."""
        posteriors: list[tuple[Tensor, Tensor]] = []
        # This VAE normalizes over the whole width, so padding would change every value.
        for _, group in groupby(images, key=lambda image: image.shape):
            mean, log_variance = self.vae.compute_posterior(torch.stack(list(group)))
            posteriors += zip(convert_to_columns(mean), convert_to_columns((log_variance / 2).exp()), strict=True)
        return posteriors

    @override
    def compute_losses(self, batch: LineBatch) -> dict[str, Tensor]:
        images = [image[..., :width] for image, width in zip(batch.images, batch.widths.tolist(), strict=True)]
        targets = [mean + std * torch.randn_like(mean) for mean, std in self.encode_posteriors(images)]
        columns = pad_rows(targets)
        inputs = columns + self.config.input_noise * torch.randn_like(columns)
        predictions = self.network(batch.token_ids, batch.token_mask, inputs)[:, :-1]
        mask = build_length_mask([len(target) for target in targets], columns.shape[1]).to(columns.device)
        return {"regression": functional.mse_loss(predictions[mask].float(), columns[mask])}

    @override
    @torch.inference_mode()
    def encode_references(self, styles: Sequence[StyleReference]) -> list[ReferenceEncoding]:
        ink_masks = [pad_to_multiple(fill_height(style.ink_mask), COLUMN_PIXELS) for style in styles]
        posteriors = self.encode_posteriors([stack_ink([ink_mask], 1, get_device(self))[0] for ink_mask in ink_masks])
        return [ReferenceEncoding(style.text, *posterior) for style, posterior in zip(styles, posteriors, strict=True)]

    def start_decoding(
        self, texts: Sequence[tuple[str, str]], prefixes: Sequence[Tensor], max_steps: int
    ) -> IncrementalDecoder:
        """Return a decoder for pairs of reference text and target text, after the references' columns `prefixes`."""
        network, device = self.network, get_device(self)
        conditions = network.encode_text(*network.tokenize(texts, device))
        # Left padding puts the next column of every row at the same position.
        inputs = pad_rows([network.embed_columns(prefix[None])[0].flip(0) for prefix in prefixes]).flip(1)
        mask = build_length_mask([len(prefix) + 1 for prefix in prefixes], inputs.shape[1]).flip(1).to(device)
        return IncrementalDecoder(network, conditions, inputs, max_steps, input_mask=mask, use_cuda_graph=mask.is_cuda)

    def predict_columns(self, states: Tensor, _noise: Tensor) -> Tensor:
        """Return the next columns for `states` (1, batch, width). The paper's prediction is deterministic."""
        return self.network.regress_columns(states[0])

    def decode_continuation(self, prefix: Tensor, columns: Tensor, length: int) -> InkMask:
        """Decode the first `length` of `columns`, with the context that the VAE needs: `prefix` and the blank run."""
        line = torch.cat([prefix, columns[: length + BLANK_RUN_LENGTH - _TRAILING_BLANK_COLUMNS]])
        start = COLUMN_PIXELS * len(prefix)
        return convert_to_ink_mask(self.decode_columns(line[None])[0, :, start : start + COLUMN_PIXELS * length])

    @override
    @torch.inference_mode()
    def generate(
        self, requests: Sequence[TextRequest[ReferenceEncoding]], steps: int | None = None
    ) -> list[InkMask | None]:
        device, texts, prefixes = get_device(self), [], []
        for request in requests:
            style_text, mean, std = request.reference
            texts.append((style_text, request.text))
            prefixes.append(mean + std.clamp(min=_MIN_POSTERIOR_STD) * sample_noise([request], mean.shape, device)[0])
        criterion = BlankRunCriterion(self.blank_classifier, texts, prefixes)
        decoder = self.start_decoding(texts, prefixes, criterion.max_steps)
        noise = sample_noise(requests, (criterion.max_steps, self.network.column_size), device)
        columns, lengths = generate_columns(decoder, self.predict_columns, criterion, noise)
        return [
            self.decode_continuation(prefix, row, length) if length else None
            for prefix, row, length in zip(prefixes, columns, lengths, strict=True)
        ]
