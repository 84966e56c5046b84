"""Builds the line generator that matches a model's variant."""

from pathlib import Path
from typing import Any

import torch

from handwriting.utils.cache import fetch_local_path
from handwriting.utils.errors import UserError
from models.batching import OUT_OF_MEMORY_MESSAGE
from models.checkpoint import get_default_verifier
from models.config import ReadBackConfig
from models.generator_model import AnyGeneratorModel
from models.inference.line_generator import LineGenerator
from models.inference.paper_lines import ContinuationLineGenerator, PaperLineGenerator
from models.inference.segment_lines import SegmentLineGenerator
from models.inference.verification import Verifier
from models.inference.word_lines import WordLineGenerator
from models.recognizer.ctc import CtcRecognizer
from models.registry import load_generator_model


def create_line_generator(
    model: AnyGeneratorModel,
    recognizer: CtcRecognizer,
    confidence: float | None,
    attempts: int,
    steps: int | None = None,
) -> LineGenerator[Any, Any]:
    """Return a line generator for `model`. With a `confidence` of None, it does not check labels; see `Verifier`."""
    arguments = model, Verifier(recognizer, confidence), attempts, steps
    match model.variant:
        case "segment":
            return SegmentLineGenerator(*arguments)
        case "word":
            return WordLineGenerator(*arguments)
        case "paper":
            return (ContinuationLineGenerator if model.model_type == "emuru" else PaperLineGenerator)(*arguments)


def load_line_generator(
    model_type: str, checkpoint: Path, read_back: ReadBackConfig, device: torch.device, steps: int | None = None
) -> LineGenerator[Any, Any]:
    """Load the "emuru" or "constant" model in `checkpoint`, and the recognizer of `read_back`, onto `device`."""
    try:
        model = load_generator_model(model_type, checkpoint).prepare_for_inference(device)
        recognizer_checkpoint = fetch_local_path(read_back.checkpoint or get_default_verifier([dict(model.config)]))
        recognizer = CtcRecognizer.load(recognizer_checkpoint).to(device)
        return create_line_generator(model, recognizer, read_back.confidence, read_back.attempts, steps)
    except torch.OutOfMemoryError:
        raise UserError(OUT_OF_MEMORY_MESSAGE) from None
