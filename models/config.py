"""Recipe settings of the neural generators. This module does not import torch."""

from pydantic import Field

from handwriting.utils.config import BaseConfig, InputPath

MAX_STEPS = 500  # of CONSTANT's sampler


class ReadBackConfig(BaseConfig):
    """The recipe's `read_back` section: how generated images are verified with a recognizer."""

    checkpoint: InputPath | None = None  # the recognizer; a bundled one by default
    confidence: float = Field(0.9, ge=0.5, lt=1)
    attempts: int = Field(8, ge=1, le=100)  # generation rounds before a line with a rejected segment is dropped
