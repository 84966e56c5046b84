"""The recipe, which configures every stage of a run, and how it is loaded."""

from collections.abc import Sequence
from typing import Annotated, Self

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from handwriting.augment.config import AugmentConfig
from handwriting.pen.config import PenConfig
from handwriting.recipe_file import ConfigDict, merge_configs, read_recipe_file
from handwriting.text.config import TextConfig
from handwriting.utils.config import BaseConfig, InputPath, Probability, parse_config
from handwriting.utils.storage import StoragePath
from models.checkpoint import download_checkpoint, get_bundled_checkpoint, is_hub_id
from models.config import MAX_STEPS, ReadBackConfig
from models.registry import GENERATOR_CLASSES
from ocr_eval.config import LiftConfig
from pipeline import GENERATORS, GeneratorName

MAX_LINE_COUNT = 1_000_000_000  # sample keys have nine digits


class GeneratorConfig(BaseConfig):
    """A generator's relative weight in the mix, and its model."""

    share: Probability
    checkpoint: InputPath | None = None  # default: the bundled weights
    steps: int | None = Field(None, ge=1, le=MAX_STEPS)  # CONSTANT's sampling steps; default: the checkpoint's


class ShardConfig(BaseConfig):
    """How the lines are divided into shards."""

    max_lines: PositiveInt = 5000
    count: PositiveInt | None = None  # default: derived from the line count


class AdaptationConfig(BaseConfig):
    """Which parts of the recipe are fitted to the --real and --unlabeled lines."""

    appearance: bool = True
    backgrounds: bool = True  # requires `appearance`
    text: bool = True
    conventions: bool = True  # requires `text`


class Recipe(BaseConfig):
    """The configuration of a run. Its field names are the keys of a recipe file, and are hashed into the run id."""

    count: Annotated[int, Field(ge=1, le=MAX_LINE_COUNT, strict=True)] = 10_000
    seed: NonNegativeInt = 0
    height: int = Field(64, ge=48, le=256)  # diacritics are illegible below 48 pixels
    generators: dict[GeneratorName, GeneratorConfig]
    text: TextConfig
    pen: PenConfig = PenConfig()
    read_back: ReadBackConfig = ReadBackConfig()
    augment: AugmentConfig = AugmentConfig()
    adapt: AdaptationConfig = AdaptationConfig()
    shards: ShardConfig = ShardConfig()
    evaluation: LiftConfig = LiftConfig()

    @field_validator("generators")
    @classmethod
    def _check_generators(cls, configs: dict[GeneratorName, GeneratorConfig]) -> dict[GeneratorName, GeneratorConfig]:
        if not any(config.share for config in configs.values()):
            raise ValueError("at least one generator needs a share above 0")
        if "pen" in configs and configs["pen"].checkpoint:
            raise ValueError("the pen has no weights; checkpoint applies to emuru and constant")
        if any(config.steps for name, config in configs.items() if name != "constant"):
            raise ValueError("steps applies only to constant")
        return configs

    @model_validator(mode="after")
    def _check_shard_count(self) -> Self:
        if self.shards.count and not self.shards.count <= self.count <= self.shards.count * self.shards.max_lines:
            raise ValueError("shards.count must give each shard between 1 and shards.max_lines lines")
        return self

    @property
    def generator_fractions(self) -> dict[GeneratorName, float]:
        """The fraction of the lines for each generator in use, in pipeline order."""
        weights = {name: config.share for name, config in self.generators.items()}
        return {name: weights[name] / sum(weights.values()) for name in GENERATORS if weights.get(name)}

    @property
    def neural_generators(self) -> list[GeneratorName]:
        """The generators in use that load a checkpoint and need style references."""
        return [name for name in self.generator_fractions if name in GENERATOR_CLASSES]

    @property
    def checkpoints(self) -> dict[str, StoragePath]:
        """The checkpoint of every model that the run loads, by model type."""
        if not self.neural_generators:
            return {}
        paths = {name: self.generators[name].checkpoint for name in self.neural_generators}
        pairs = [*paths.items(), ("reader", self.read_back.checkpoint), ("gauge", None)]
        return {model_type: path or get_bundled_checkpoint(model_type) for model_type, path in pairs}


def parse_recipe(raw_config: ConfigDict, name: str, base_directory: StoragePath) -> Recipe:
    """Validate `raw_config`, and download the checkpoints that the run loads by Hugging Face id.

    `name` identifies the recipe in error messages. Relative paths start from `base_directory`.
    """

    def resolve_hub_id(section: ConfigDict) -> ConfigDict:
        checkpoint = section.get("checkpoint")
        if isinstance(checkpoint, str) and is_hub_id(checkpoint, base_directory):
            return {"checkpoint": download_checkpoint(checkpoint)}
        return {}

    recipe = parse_config(Recipe, raw_config, f"recipe {name}", base_directory)
    if not recipe.neural_generators:
        return recipe
    downloads = {
        "generators": {key: resolve_hub_id(raw_config["generators"][key]) for key in recipe.neural_generators},
        "read_back": resolve_hub_id(raw_config.get("read_back", {})),
    }
    return parse_config(Recipe, merge_configs(raw_config, downloads), f"recipe {name}", base_directory)


def load_recipe(name_or_path: str | StoragePath, overrides: Sequence[str] = ()) -> Recipe:
    """Load a built-in recipe or a YAML file. Each of `overrides` has the form KEY=VALUE, as for --set."""
    recipe_file = read_recipe_file(str(name_or_path), overrides)
    return parse_recipe(recipe_file.raw_config, str(name_or_path), recipe_file.directory)
