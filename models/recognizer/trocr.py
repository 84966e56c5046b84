"""TrOCR, or any Hugging Face vision encoder with a text decoder, as a recognizer."""

from collections.abc import Sequence
from itertools import batched
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, Self, override

import torch
import transformers
from PIL import Image
from torch import Tensor
from torch.nn import functional

from handwriting.image.forms import isolate_writing
from handwriting.image.normalization import extract_ink
from handwriting.image.ops import HEIGHT, resize_to_height, to_grayscale, trim_sides
from handwriting.types import ImageArray, InkMask
from handwriting.unicode import clean_text
from handwriting.utils.config import BaseConfig
from handwriting.utils.errors import UserError
from handwriting.utils.storage import open_atomic_path
from models.batching import pad_rows
from models.device import get_device
from models.recognizer.base import LabeledImage, Recognizer

_MAX_TOKENS = 200  # an accented letter can take three
_IGNORE_INDEX = -100
_PREDICTION_BATCH_SIZE = 8


class TrOcrBatch(NamedTuple):
    """A training batch."""

    pixel_values: Tensor  # (batch, 3, height, width)
    decoder_input_ids: Tensor  # (batch, tokens)
    labels: Tensor  # (batch, tokens)


class TrOcr(Recognizer[BaseConfig]):
    """A wrapper whose checkpoints are in Hugging Face's layout, so that `transformers` loads them too."""

    model_type = "trocr"

    def __init__(self, network: Any, processor: Any) -> None:
        super().__init__(BaseConfig())
        self.network = network
        self.processor = processor

    @classmethod
    def from_pretrained(cls, name: str) -> Self:
        """Load the directory or Hugging Face id `name`, without running any code from it."""
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        try:
            network = transformers.VisionEncoderDecoderModel.from_pretrained(name, dtype=torch.float32)
            processor = transformers.TrOCRProcessor.from_pretrained(name, trust_remote_code=False)
        except Exception as error:  # transformers raises many unrelated exception types
            raise UserError(
                f"{name}: not a TrOCR model that can be loaded ({' '.join(str(error).split())[:200]}); "
                "check the name and the network, or use a local directory"
            ) from None
        return cls(network, processor).eval()

    @override
    @classmethod
    def load(cls, directory: Path) -> Self:
        return cls.from_pretrained(str(directory))

    @override
    def save(self, directory: Path, *, quantize: bool = False) -> None:
        with TemporaryDirectory(dir=directory.parent) as staging_directory:
            self.network.save_pretrained(staging_directory)
            self.processor.save_pretrained(staging_directory)
            for file in Path(staging_directory).iterdir():
                with open_atomic_path(directory / file.name) as temporary_path:
                    file.replace(temporary_path)

    @override
    def preprocess(self, image: ImageArray) -> InkMask:
        return trim_sides(extract_ink(resize_to_height(isolate_writing(to_grayscale(image)), HEIGHT)), margin=8)

    @override
    def can_fit_label(self, ink_mask: InkMask, text: str) -> bool:
        return len(self._encode_text(text)) <= _MAX_TOKENS

    def _encode_text(self, text: str) -> list[int]:
        tokenizer = self.processor.tokenizer
        return [*tokenizer(text, add_special_tokens=False, split_special_tokens=True).input_ids, tokenizer.eos_token_id]

    def _encode_images(self, images: Sequence[ImageArray]) -> Tensor:
        rgb_images = [Image.fromarray(image).convert("RGB") for image in images]
        pixel_values: Tensor = self.processor(images=rgb_images, return_tensors="pt").pixel_values
        return pixel_values

    @override
    def collate(self, examples: Sequence[LabeledImage]) -> TrOcrBatch:
        labels = pad_rows([torch.tensor(self._encode_text(text)[:_MAX_TOKENS]) for _, text in examples], _IGNORE_INDEX)
        input_ids = functional.pad(labels[:, :-1], (1, 0), value=self.network.generation_config.decoder_start_token_id)
        input_ids = input_ids.masked_fill(input_ids == _IGNORE_INDEX, self.processor.tokenizer.pad_token_id)
        return TrOcrBatch(self._encode_images([255 - ink_mask for ink_mask, _ in examples]), input_ids, labels)

    @override
    def compute_losses(self, batch: TrOcrBatch) -> dict[str, Tensor]:
        output = self.network(
            pixel_values=batch.pixel_values, decoder_input_ids=batch.decoder_input_ids, use_cache=False
        )
        return {"tokens": functional.cross_entropy(output.logits.float().flatten(0, 1), batch.labels.flatten())}

    @torch.inference_mode()
    def predict_raw_images(self, images: Sequence[ImageArray], max_tokens: int = _MAX_TOKENS) -> list[str]:
        """Transcribe `images` without `preprocess`, as a published model expects them."""
        texts = []
        for batch in batched(images, _PREDICTION_BATCH_SIZE, strict=False):
            pixel_values = self._encode_images(batch).to(get_device(self))
            tokens = self.network.generate(pixel_values, max_new_tokens=max_tokens, num_beams=1, use_cache=True)
            texts += self.processor.batch_decode(tokens, skip_special_tokens=True)
        return list(map(clean_text, texts))

    @override
    def predict(self, ink_masks: Sequence[InkMask]) -> list[str]:
        return self.predict_raw_images([255 - ink_mask for ink_mask in ink_masks])
