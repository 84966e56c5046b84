"""Labeled synthetic handwriting for OCR training. docs/api.md describes this API.

Each name is imported on first use, so `import inkmill` loads neither torch nor Beam.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from handwriting.utils.errors import UserError
    from models.loader import MixedLines, pad_batch
    from models.read import LineRecognizer
    from models.scribe import Scribe
    from pipeline.api import generate_samples, generate_shards

__all__ = ["LineRecognizer", "MixedLines", "Scribe", "UserError", "generate_samples", "generate_shards", "pad_batch"]

_MODULES_BY_NAME = {
    "LineRecognizer": "models.read",
    "MixedLines": "models.loader",
    "Scribe": "models.scribe",
    "UserError": "handwriting.utils.errors",
    "generate_samples": "pipeline.api",
    "generate_shards": "pipeline.api",
    "pad_batch": "models.loader",
}

if not TYPE_CHECKING:  # a visible __getattr__ would make type checkers accept any name

    def __getattr__(name: str) -> Any:
        if name not in _MODULES_BY_NAME:
            raise AttributeError(f"module 'inkmill' has no attribute '{name}'")
        return getattr(import_module(_MODULES_BY_NAME[name]), name)


def __dir__() -> list[str]:
    return __all__
