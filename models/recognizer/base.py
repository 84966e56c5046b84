"""The interface of models that transcribe line images."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from handwriting.types import ImageArray, InkMask
from handwriting.utils.config import BaseConfig
from models.base import Model

type LabeledImage = tuple[InkMask, str]


class Recognizer[Config: BaseConfig = Any](Model[Config]):
    """A trainable line recognizer. All ink masks that its methods take come from `preprocess`."""

    @abstractmethod
    def preprocess(self, image: ImageArray) -> InkMask:
        """Convert a line image to the model's input."""

    @abstractmethod
    def can_fit_label(self, ink_mask: InkMask, text: str) -> bool:
        """Return whether the model's output for `ink_mask` is long enough to represent `text`."""

    @abstractmethod
    def collate(self, examples: Sequence[LabeledImage]) -> Any:
        """Convert `examples` to a batch of CPU tensors for `compute_losses`."""

    @abstractmethod
    def predict(self, ink_masks: Sequence[InkMask]) -> list[str]:
        """Transcribe `ink_masks` by greedy decoding."""

    def predict_images(self, images: Sequence[ImageArray]) -> list[str]:
        """Preprocess and transcribe `images`."""
        return self.predict(list(map(self.preprocess, images)))
