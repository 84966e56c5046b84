"""Scores that compare generated lines with real lines.

A score has its published name, such as FID, only if it is computed with the published backbone.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import mean
from typing import Protocol, override

import numpy as np
import torch
from PIL import Image
from scipy import linalg

from handwriting.datasets.labeled_line import LabeledLine
from handwriting.image.normalization import extract_line_ink
from handwriting.image.ops import HEIGHT
from handwriting.types import ImageArray, InkMask
from handwriting.utils.config import BaseRecord
from handwriting.utils.rng import create_rng
from models.registry import load_recognizer
from ocr_eval.image_quality.backbones import Backbone, binarize, extract_column_features, extract_square_features
from ocr_eval.image_quality.writer_classifier import HingeClassifier, normalize_strokes
from ocr_eval.metrics import compute_raw_error_rates

PUBLISHED_RECOGNIZER = "microsoft/trocr-base-handwritten"

_PUBLISHED_MAX_TOKENS = 64
_KID_SUBSET_COUNT = 100
_KID_SUBSET_SIZE = 1000

type Lines = Sequence[LabeledLine]
type Predictor = Callable[[Lines], list[str]]


def compute_frechet_distance(first: np.ndarray, second: np.ndarray) -> float:
    """Return |m1 - m2|^2 + trace(C1 + C2 - 2 sqrt(C1 C2)) of two (images, features) arrays, with unbiased C1, C2."""
    centered = [(features - features.mean(axis=0)) / np.sqrt(len(features) - 1) for features in (first, second)]
    # With C1 = A'A and C2 = B'B, trace(sqrt(C1 C2)) is the sum of the singular values of AB'. This avoids the matrix
    # square root, which is unstable with fewer images than features.
    first_factor, second_factor = (linalg.qr(features, mode="economic")[1] for features in centered)
    trace_of_root = linalg.svdvals(first_factor @ second_factor.T).sum()
    first_trace, second_trace = (np.square(features).sum() for features in centered)
    mean_distance = np.square(first.mean(axis=0) - second.mean(axis=0)).sum()
    return float(mean_distance + first_trace + second_trace - 2 * trace_of_root)


def compute_kernel_distance(first: np.ndarray, second: np.ndarray) -> float:
    """Return the unbiased MMD^2 of two (images, features) arrays, averaged over seeded subsets.

    The kernel is (x.y / features + 1)^3.
    """
    size, rng = min(_KID_SUBSET_SIZE, len(first), len(second)), create_rng(0, "kernel subsets")
    first_kernel, second_kernel, cross_kernel = (
        (x @ y.T / first.shape[1] + 1) ** 3 for x, y in ((first, first), (second, second), (first, second))
    )

    def compute_off_diagonal_mean(kernel: np.ndarray, rows: np.ndarray) -> float:
        return float(kernel[np.ix_(rows, rows)].sum() - kernel[rows, rows].sum()) / (size * (size - 1))

    distances = []
    for _ in range(_KID_SUBSET_COUNT):
        first_rows, second_rows = (rng.choice(len(features), size, replace=False) for features in (first, second))
        distances.append(
            compute_off_diagonal_mean(first_kernel, first_rows)
            + compute_off_diagonal_mean(second_kernel, second_rows)
            - 2 * cross_kernel[np.ix_(first_rows, second_rows)].mean()
        )
    return float(np.mean(distances))


class Score(BaseRecord):
    """One score of one generator. The field names are keys of quality.json."""

    name: str
    backbone: str
    value: float
    lines: int  # the number of generated lines scored


class Scorer(Protocol):
    """A group of related scores, relative to a fixed set of real lines."""

    def compute_scores(self, generated: Lines) -> list[Score]:
        """Return the scores that are defined for `generated`."""


@dataclass
class FidScorer(Scorer):
    """Frechet Inception distance (FID), kernel Inception distance (KID), and FID of binarized images (BFID)."""

    backbone: Backbone
    real: Lines

    def _extract_features(self, lines: Lines) -> tuple[np.ndarray, np.ndarray]:
        images = [line.load_color_image() for line in lines]
        binarized = list(map(binarize, images))
        return extract_square_features(self.backbone, images), extract_square_features(self.backbone, binarized)

    @cached_property
    def _real_features(self) -> tuple[np.ndarray, np.ndarray]:
        return self._extract_features(self.real)

    @override
    def compute_scores(self, generated: Lines) -> list[Score]:
        if min(len(generated), len(self.real)) < 2:
            return []
        color, binary = zip(self._real_features, self._extract_features(generated), strict=True)
        names = ("Frechet distance", "Kernel distance x 1000", "Frechet distance, binarised")
        if self.backbone.is_published:
            names = ("FID", "KID x 1000", "BFID")
        values = (
            compute_frechet_distance(*color),
            1000 * compute_kernel_distance(*color),
            compute_frechet_distance(*binary),
        )
        return [
            Score(name=name, backbone=self.backbone.name, value=value, lines=len(generated))
            for name, value in zip(names, values, strict=True)
        ]


def _compute_centroid_distance(first: np.ndarray, second: np.ndarray) -> float:
    return float(np.linalg.norm(first.mean(axis=0) - second.mean(axis=0)))


@dataclass
class HwdScorer(Scorer):
    """Handwriting distance (HWD) of lines that imitate a writer of `real`, and the distance with writers pooled."""

    backbone: Backbone
    real: Lines

    def _extract_features_by_writer(self, lines: Lines) -> dict[str, np.ndarray]:
        features_by_writer = defaultdict(list)
        for line in lines:
            features_by_writer[line.writer].append(extract_column_features(self.backbone, line.load_color_image()))
        return {writer: np.concatenate(features) for writer, features in features_by_writer.items()}

    @cached_property
    def _real_features(self) -> dict[str, np.ndarray]:
        return self._extract_features_by_writer(self.real)

    @override
    def compute_scores(self, generated: Lines) -> list[Score]:
        real_features, features = self._real_features, self._extract_features_by_writer(generated)
        pooled = (np.concatenate(list(by_writer.values())) for by_writer in (real_features, features))
        name, value = "Column distance, writers pooled", _compute_centroid_distance(*pooled)
        scores = [Score(name=name, backbone=self.backbone.name, value=value, lines=len(generated))]
        if writers := (real_features.keys() & features.keys()) - {""}:
            name = "HWD" if self.backbone.is_published else "Column distance by writer"
            value = mean(_compute_centroid_distance(real_features[writer], features[writer]) for writer in writers)
            line_count = sum(line.writer in writers for line in generated)
            scores.append(Score(name=name, backbone=self.backbone.name, value=value, lines=line_count))
        return scores


def load_predictor(name: str, device: torch.device) -> Predictor:
    """Load a checkpoint directory with its own preprocessing, or a Hugging Face TrOCR with the published resizing."""
    if Path(name).is_dir():
        recognizer = load_recognizer(Path(name), device.type)
        return lambda lines: recognizer.predict_images([line.load_image() for line in lines])
    from models.recognizer.trocr import TrOcr

    def load_resized_image(line: LabeledLine) -> ImageArray:
        image = line.load_color_image()
        width = max(1, HEIGHT * image.width // image.height)
        return np.asarray(image.resize((width, HEIGHT), Image.Resampling.NEAREST))

    trocr = TrOcr.from_pretrained(name).to(device)
    return lambda lines: trocr.predict_raw_images(list(map(load_resized_image, lines)), _PUBLISHED_MAX_TOKENS)


@dataclass
class CerScorer(Scorer):
    """CER and WER without text normalization, and delta-CER: the absolute difference from the CER of `real`."""

    recognizer_name: str
    predict: Predictor
    real: Lines

    def _compute_error_rates(self, lines: Lines) -> tuple[float, float]:
        return compute_raw_error_rates([line.text for line in lines], self.predict(lines))

    @cached_property
    def _real_cer(self) -> float:
        return self._compute_error_rates(self.real)[0]

    @override
    def compute_scores(self, generated: Lines) -> list[Score]:
        cer, wer = self._compute_error_rates(generated)
        values = {
            "delta-CER" if self.recognizer_name == PUBLISHED_RECOGNIZER else "CER gap": abs(cer - self._real_cer),
            "CER of the real lines": self._real_cer,
            "CER": cer,
            "WER": wer,
        }
        return [
            Score(name=name, backbone=self.recognizer_name, value=value, lines=len(generated))
            for name, value in values.items()
        ]


def _load_strokes(line: LabeledLine) -> InkMask:
    return normalize_strokes(extract_line_ink(line.load_image()))


class WriterAccuracyScorer(Scorer):
    """The fraction of generated lines that a classifier trained on `real` assigns to the writer they imitate."""

    def __init__(self, real: Lines) -> None:
        self._real = [line for line in real if line.writer]
        self._writers = sorted({line.writer for line in self._real})

    @cached_property
    def _classifier(self) -> HingeClassifier:
        torch.manual_seed(0)
        writer_indices = [self._writers.index(line.writer) for line in self._real]
        return HingeClassifier(list(map(_load_strokes, self._real)), writer_indices)

    @override
    def compute_scores(self, generated: Lines) -> list[Score]:
        lines = [line for line in generated if line.writer in self._writers]
        if len(self._writers) < 2 or not lines:
            return []
        accuracy = mean(
            self._writers[self._classifier.predict_writer(_load_strokes(line))] == line.writer for line in lines
        )
        backbone = f"hinge features, among {len(self._writers)} writers"
        return [Score(name="Writer accuracy", backbone=backbone, value=accuracy, lines=len(lines))]
