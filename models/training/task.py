"""The inputs of a training run, and the task (model, hyperparameters and data) that is built from them."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from handwriting.augment.config import AugmentConfig
from handwriting.datasets.labeled_line import LabeledLine
from handwriting.pen.config import PenConfig
from handwriting.pen.fonts import list_font_files, load_font
from handwriting.pen.generator import Pen
from handwriting.text.config import TextConfig
from handwriting.text.sampler import TextSampler
from handwriting.types import InkMask
from handwriting.unicode import EUROPEAN_LETTERS, fold_variants
from handwriting.utils.errors import UserError
from handwriting.utils.rng import create_rng
from models.base import Model
from models.checkpoint import get_bundled_checkpoint
from models.data.font_lines import FontLineConfig, FontLineSampler
from models.data.lines import LineSet
from models.data.sources import Aligner, LineSource, RealDataset, build_sources
from models.data.synthetic import load_synthetic_lines
from models.data.text import TrainingTextSampler
from models.optimization import OptimizationConfig

_VOCABULARY_LINE_COUNT = 20_000  # lines from which the words of font lines are collected
_SYNTHETIC_LINE_COUNTS = {"cpu": 5000, "cuda": 60_000}
_MAX_SYNTHETIC_LINES_PER_STEP = 4  # limits the rendering time of a short run
_FINE_TUNING_LEARNING_RATE_FACTOR = 0.15


@dataclass(frozen=True, slots=True)
class TaskConfig:
    """The data and initial weights of a training run, with the builders that several tasks share."""

    preset: str
    texts: Sequence[TextConfig]
    pen: PenConfig
    augment: AugmentConfig
    _: KW_ONLY
    real_datasets: Sequence[RealDataset] = ()
    init_checkpoint: Path | None = None
    component_checkpoints: Mapping[str, Path] = field(default_factory=dict)  # other models it needs, by model type
    long_lines: bool = False
    converts_to_segments: bool = False  # whether a word model in `init_checkpoint` gets a writer encoder
    adds_european_letters: bool = False  # the base preset always has them
    real_fraction: float = 0.5
    synthetic_line_count: int | None = None  # by default, derived from `device` and `max_steps`
    max_steps: float = math.inf
    seed: int = 0
    device: torch.device = field(default=torch.device("cpu"))

    @property
    def real_lines(self) -> list[LabeledLine]:
        """The lines of all real datasets."""
        return [line for dataset in self.real_datasets for line in dataset.lines]

    @property
    def characters(self) -> frozenset[str]:
        """The characters of the recipes and of the real labels."""
        return frozenset().union(*(text.characters for text in self.texts), *(line.text for line in self.real_lines))

    def get_alphabet(self, prefix: str = "") -> str:
        """Return `prefix`, whose characters keep their indices, and then the other characters of the training data."""
        text = "".join(self.characters)
        if self.preset == "base" or self.adds_european_letters:
            text += EUROPEAN_LETTERS
        return prefix + "".join(sorted({*text, *fold_variants(text)} - set(prefix)))

    def choose_batch_size(self, *, cpu: int, cuda: int) -> int:
        """Return the batch size for the device."""
        return cuda if self.device.type == "cuda" else cpu

    def choose_learning_rate(self, from_scratch: float) -> float:
        """Return the learning rate `from_scratch`, reduced if this run fine-tunes a checkpoint."""
        is_fine_tuning = self.init_checkpoint and not self.converts_to_segments
        return from_scratch * _FINE_TUNING_LEARNING_RATE_FACTOR if is_fine_tuning else from_scratch

    def build_aligner(self) -> Aligner:
        """Return an aligner with the recognizer of --reader, or the bundled one."""
        return Aligner(self.component_checkpoints.get("reader") or get_bundled_checkpoint("recognizer"), self.device)

    def load_synthetic_lines(self, alphabet: str) -> LineSet:
        """Render the synthetic lines over `alphabet`, or load them from the cache."""
        default_count = min(
            _SYNTHETIC_LINE_COUNTS[self.device.type], _MAX_SYNTHETIC_LINES_PER_STEP * self.max_steps + 8
        )
        line_count = self.synthetic_line_count or int(default_count)
        return load_synthetic_lines(self.texts, fold_variants(alphabet), self.pen, line_count, self.seed)

    def build_sources(self, alphabet: str, dropped_fraction: float, *, aligns_all: bool) -> list[LineSource]:
        """Prepare the training lines, or load them from the cache. See `models.data.sources.build_sources`."""
        return build_sources(
            self.load_synthetic_lines(alphabet),
            self.real_datasets,
            self.real_fraction,
            self.build_aligner(),
            dropped_fraction=dropped_fraction,
            aligns_all=aligns_all,
            seed=self.seed,
        )

    def build_pen(self, pen_config: PenConfig) -> Pen:
        """Return a pen with the style ranges of `pen_config` and this run's fonts."""
        return Pen(pen_config.model_copy(update={"fonts": self.pen.fonts}))

    def build_text_sampler(self, supports_character: Callable[[str], bool]) -> TrainingTextSampler:
        """Return a sampler of the recipes' text, restricted to the supported characters."""
        samplers = [TextSampler(text, 0, supports_character) for text in self.texts]
        return TrainingTextSampler(samplers, frozenset(filter(supports_character, self.characters)))

    def build_font_line_sampler(self, line_config: FontLineConfig) -> FontLineSampler:
        """Return a sampler of the recipes' words in this run's fonts."""
        sampler, rng = self.build_text_sampler(lambda _: True), create_rng(0, "font words")
        words = sorted({word for _ in range(_VOCABULARY_LINE_COUNT) for word in sampler.sample_line(rng).split()})
        return FontLineSampler(list(map(load_font, list_font_files(self.pen.fonts))), words, line_config)

    def check_no_real_lines(self, model_name: str) -> None:
        """Raise UserError if there are real lines, which `model_name` cannot train on."""
        if self.real_lines:
            raise UserError(f"--data: {model_name} trains only on synthetic lines; omit --data")


@dataclass(frozen=True, slots=True)
class Task:
    """A model with its hyperparameters and data.

    If `sample_batch` is set, it samples each batch of a given size on the device. Otherwise `sample_examples`,
    `get_size`, `get_group` and `collate` define a `SeededBatchDataset`. `render_samples` returns the rows of
    samples.png.
    """

    model: Model[Any]
    optimization_config: OptimizationConfig
    sample_examples: Callable[[np.random.Generator], Iterator[Any]] = lambda _: iter(())
    get_size: Callable[[Any], int] = lambda _: 0
    render_samples: Callable[[], list[InkMask]] = list
    get_group: Callable[[Any], int] | None = None
    sample_batch: Callable[[int, np.random.Generator], Any] | None = None
    collate: Callable[[list[Any]], Any] = list
