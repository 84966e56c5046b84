"""The `evaluation` section of a recipe. Importing this module does not load torch."""

from pathlib import Path

from pydantic import NonNegativeInt, PositiveInt, field_validator

from handwriting.utils.config import BaseConfig, Probability

CRNN_PRESET_NAMES = ("plain", "small", "standard", "large")

BUNDLED_RECOGNIZER = "bundled"

Schedule = tuple[Probability, Probability]  # the synthetic fraction at the first step and at the last step


class ArmTrainingConfig(BaseConfig):
    """The training options that all arms share. The field names are hashed into the arm directory names."""

    reader: str = "standard"  # the recognizer: a CRNN preset, or a TrOCR directory or Hugging Face id
    steps: PositiveInt = 4000
    batch_size: PositiveInt = 8

    @field_validator("reader")
    @classmethod
    def _validate_recognizer(cls, name: str) -> str:
        if name not in CRNN_PRESET_NAMES and "/" not in name and not Path(name).is_dir():
            raise ValueError(f"expected one of {', '.join(CRNN_PRESET_NAMES)}, or a TrOCR directory or Hugging Face id")
        return name

    @property
    def example_count(self) -> int:
        """The number of training examples that one arm consumes, including repeats."""
        return self.steps * self.batch_size


class LiftConfig(ArmTrainingConfig):
    """The options of a lift experiment."""

    real_lines: tuple[PositiveInt, ...] = ()  # real training set sizes to evaluate, besides 0 and the full set
    schedules: tuple[Schedule, ...] = ()  # empty selects `recommend_schedule` for each size
    by_generator: bool = False
    fine_tuning_steps: NonNegativeInt | None = None  # of the pretrained arms; default: a quarter of `steps`
    seed: NonNegativeInt = 0
    seeds: PositiveInt = 1  # runs per arm, with consecutive seeds from `seed`

    @property
    def pretrained_steps(self) -> int:
        """The steps of each arm that starts from the bundled recognizer. 0 means that there are no such arms."""
        if self.fine_tuning_steps is not None:
            return self.fine_tuning_steps
        return self.steps // 4 if self.reader in CRNN_PRESET_NAMES else 0

    @property
    def arm_config(self) -> ArmTrainingConfig:
        """The subset of the options that affects the training of one arm."""
        return ArmTrainingConfig(**self.model_dump(include=set(ArmTrainingConfig.model_fields)))
