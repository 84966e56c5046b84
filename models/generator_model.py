"""The interface that Emuru and CONSTANT share: generate images of short texts in the style of a reference.

Each has three variants, which `models.registry` selects from the config:

- A segment model has a writer encoder. It generates segments: runs of whole words, cut in the middle of the gaps
  around them, upright on the canonical canvas.
- A word model, as in version 0.2.0, generates single words from estimated style parameters.
- A paper model is the architecture of the original publication.
"""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, Self, override

import numpy as np
import torch
from torch import Tensor

from handwriting.types import InkMask
from handwriting.utils.config import BaseConfig
from models.base import Model
from models.batching import pad_rows
from models.optimization import OptimizationConfig
from models.vae.model import Vae, VaeConfig

SEGMENT_WIDTH = 320  # maximum, in pixels
MAX_SEGMENT_LENGTH = 20  # characters
RETRY_STYLE_DECAY = 0.7  # the most unusual styles are the least legible, so each retry follows the reference less


class GeneratorConfig(BaseConfig):
    """The settings that Emuru and CONSTANT share. Field names are stored in checkpoints."""

    alphabet: str = ""  # set from the training text
    vae: VaeConfig
    writer_width: int = 0  # of the writer encoder; above 0 in a segment model
    habits: tuple[str, ...] = ()  # the style parameters that condition a word model
    longest_part: int = 8  # maximum characters of a segment, or of a word in the other variants


type Presets = Mapping[str, tuple[GeneratorConfig, OptimizationConfig]]


class ReferenceLine(NamedTuple):
    """The style input of a segment model: a normalized line and the recognizer's prediction for it."""

    ink_mask: InkMask
    text: str
    centers: np.ndarray  # (len(text),) in pixels


class SegmentBatch(NamedTuple):
    """A segment model's training batch. Character ids come from `encode_characters`, and 0 is padding."""

    targets: Tensor  # (batch, 1, 64, SEGMENT_WIDTH), padded on the right
    target_views: Tensor  # `targets` tiled to the full width and with other stroke widths, for the contrastive losses
    column_counts: Tensor  # (batch,) the width of each target in latent columns
    characters: Tensor  # (batch, MAX_SEGMENT_LENGTH)
    centers: Tensor  # (batch, MAX_SEGMENT_LENGTH) in latent columns
    references: Tensor  # (batch, 1, 64, reference width)
    reference_characters: Tensor  # (batch, reference frames): each character's id, in the frame at its center
    writers: Tensor  # (batch,) writer ids


@dataclass(frozen=True, slots=True)
class TextRequest[Encoding]:
    """One text to generate."""

    text: str
    reference: Encoding  # from the model's `encode_references`
    rng: np.random.Generator
    failure_count: int = 0  # rejected attempts at this text

    @property
    def style_strength(self) -> float:
        """How closely to follow the reference: 1 for the first two attempts, and then decaying."""
        return float(RETRY_STYLE_DECAY ** max(0, self.failure_count - 1))


class GeneratorModel[Config: GeneratorConfig, Style, Encoding](Model[Config]):
    """A frozen VAE and a network that generates its latents. It encodes each `Style` to an `Encoding` once."""

    variant: ClassVar[Literal["segment", "word", "paper"]]
    presets: ClassVar[Presets]

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.vae = Vae.from_config(config.vae).requires_grad_(requires_grad=False).eval()

    @override
    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.vae.eval()  # its dropout would corrupt the target latents
        return self

    @abstractmethod
    def prepare_for_inference(self, device: torch.device) -> Self:
        """Move the model to `device`, and select the fastest precision there."""

    @abstractmethod
    def encode_references(self, styles: Sequence[Style], /) -> list[Encoding]:
        """Compute, for each style reference, the state that all texts of a line share."""

    @abstractmethod
    def generate(self, requests: Sequence[TextRequest[Encoding]], steps: int | None = None) -> list[InkMask | None]:
        """Generate one batch. The result is None for a text that the model did not finish.

        `steps` overrides the step count of CONSTANT's sampler. Emuru ignores it.
        """


type AnyGeneratorModel = GeneratorModel[Any, Any, Any]


def encode_characters(text: str, alphabet: str) -> np.ndarray:
    """Return (len(text),) ids: 1 plus the character's index in `alphabet`, or 0 if it is not in it."""
    code_points = np.frombuffer(text.encode("utf-32-le"), np.uint32)
    ids = np.zeros(2 + max(map(ord, alphabet)), np.int16)
    ids[list(map(ord, alphabet))] = np.arange(1, len(alphabet) + 1)
    return ids.take(code_points.clip(max=len(ids) - 1))


def encode_texts(texts: Sequence[str], alphabet: str, device: torch.device | str = "cpu") -> Tensor:
    """Return the character ids (batch, longest text) of `texts`, padded with 0."""
    return pad_rows([torch.from_numpy(encode_characters(text, alphabet)) for text in texts]).to(device, torch.long)


def sample_noise(requests: Sequence[TextRequest[Any]], shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Return Gaussian noise (batch, *shape). Each row comes from its request's RNG, so batching cannot change it."""
    noise = np.stack([request.rng.standard_normal(shape, np.float32) for request in requests])
    return torch.from_numpy(noise).to(device)
