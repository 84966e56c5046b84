"""Base classes and field types for validated configs and stored records."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import pydantic
from pydantic import AfterValidator, BaseModel, Field, PlainSerializer, PlainValidator
from upath import UPath

from handwriting.utils.errors import UserError
from handwriting.utils.storage import StoragePath, resolve_path

REDACT_PATHS = {"redact_paths": True}  # the `model_dump` context for a config that will be shared

_STRICT_MODEL = pydantic.ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

Bounds = tuple[float, float]
Probability = Annotated[float, Field(ge=0, le=1)]


class BaseConfig(BaseModel):
    """An immutable set of options. Unknown keys and non-finite numbers are errors."""

    model_config = _STRICT_MODEL


class BaseRecord(BaseModel):
    """An immutable result that is stored as JSON. Its field names are part of the file format."""

    model_config = _STRICT_MODEL


@dataclass(frozen=True, slots=True)
class _BoundsValidator:
    minimum: float
    maximum: float

    def __call__(self, bounds: Bounds) -> Bounds:
        if not self.minimum <= bounds[0] <= bounds[1] <= self.maximum:
            raise ValueError(f"expected [low, high] within {self.minimum} to {self.maximum}")
        return bounds


def limit_bounds(minimum: float, maximum: float) -> AfterValidator:
    """Return a validator for a `Bounds` field that requires minimum <= low <= high <= maximum."""
    return AfterValidator(_BoundsValidator(minimum, maximum))


def get_field_limits(config_class: type[BaseConfig], field_name: str) -> Bounds:
    """Return the minimum and maximum that `limit_bounds` set for a field."""
    validator = config_class.model_fields[field_name].metadata[0].func
    return validator.minimum, validator.maximum


def _validate_path(value: object, info: pydantic.ValidationInfo) -> StoragePath:
    if not isinstance(value, str | Path | UPath):
        raise ValueError("expected a path")
    path = resolve_path(value)
    return path if path.is_absolute() else ((info.context or Path()) / str(path)).absolute()


def _serialize_path(path: StoragePath, info: pydantic.SerializationInfo) -> str:
    return "<redacted>" if info.context == REDACT_PATHS else str(path)


InputPath = Annotated[StoragePath, PlainValidator(_validate_path), PlainSerializer(_serialize_path)]


def parse_config[Config: BaseModel](
    config_class: type[Config], raw_config: Any, source: str, directory: StoragePath | None = None
) -> Config:
    """Validate `raw_config`, resolving its relative paths against `directory`.

    Raises:
        UserError: The message names `source` and the first invalid key.
    """
    try:
        return config_class.model_validate(raw_config, context=directory)
    except pydantic.ValidationError as error:
        first_error = error.errors()[0]
        key = ".".join(map(str, first_error["loc"])) or "top level"
        if first_error["type"] == "extra_forbidden":
            raise UserError(f"{source}: unknown key '{key}'; check its spelling in docs/recipes.md") from None
        cause = first_error["msg"].removeprefix("Value error, ")
        raise UserError(f"{source}: bad value for '{key}': {cause}") from None
