"""The arms of a lift experiment: the training data of each recognizer, and the directory that caches its results."""

import json
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path

from handwriting.datasets.labeled_line import LabeledLine
from handwriting.datasets.mixing import recommend_schedule
from handwriting.datasets.splits import shuffle_lines
from handwriting.datasets.synthetic import SyntheticSet
from handwriting.utils.config import BaseRecord
from handwriting.utils.errors import UserError
from handwriting.utils.storage import compute_file_digest, compute_json_digest, write_atomically
from models.checkpoint import WEIGHTS_FILE, get_bundled_checkpoint
from ocr_eval.config import BUNDLED_RECOGNIZER, CRNN_PRESET_NAMES, ArmTrainingConfig, LiftConfig, Schedule


@dataclass(frozen=True, slots=True)
class Arm:
    """The training data and seed of one recognizer."""

    real: Sequence[LabeledLine] = ()  # includes the validation lines
    synthetic: SyntheticSet | None = None
    schedule: Schedule | None = None  # set only if there are both real and synthetic lines
    seed: int = 0
    fine_tuning_steps: int = 0  # if above 0, the arm starts from the bundled recognizer and takes this many steps
    unlabeled: Sequence[LabeledLine] = ()  # for self-training

    @property
    def real_images(self) -> set[str]:
        """The digests of the arm's real images, and of those used to generate its synthetic lines."""
        digests = {line.digest for line in (*self.real, *self.unlabeled)}
        return digests.union(self.synthetic.real_images if self.synthetic else ())

    def resolve_config(self, shared_config: ArmTrainingConfig) -> ArmTrainingConfig:
        """Return the options with which this arm trains."""
        changes = {"reader": BUNDLED_RECOGNIZER, "steps": self.fine_tuning_steps}
        return shared_config.model_copy(update=changes) if self.fine_tuning_steps else shared_config

    def compute_directory_name(self, config: ArmTrainingConfig, weights_digest: str = "") -> str:
        """Return a digest of all training inputs. `weights_digest` comes from `compute_weights_digest`."""
        synthetic = self.synthetic
        synthetic_key = synthetic and [synthetic.digest, synthetic.last_index, synthetic.generator]
        real_key = _compute_lines_digest(self.real)
        key = [real_key, synthetic_key, self.schedule, self.seed, config.model_dump(), version("inkmill")]
        optional_keys = [weights_digest, self.unlabeled and _compute_lines_digest(self.unlabeled)]
        return compute_json_digest([*key, *filter(None, optional_keys)])[:16]


def compute_weights_digest(config: ArmTrainingConfig) -> str:
    """Return the digest of the initial weights that `config.reader` names, or "" if they are not local files."""
    if config.reader == BUNDLED_RECOGNIZER:
        return compute_file_digest(get_bundled_checkpoint("recognizer") / WEIGHTS_FILE)
    if config.reader in CRNN_PRESET_NAMES or not (directory := Path(config.reader)).is_dir():
        return ""
    return compute_json_digest(
        [(file.name, compute_file_digest(file)) for file in sorted(directory.iterdir()) if file.is_file()]
    )


def _compute_lines_digest(lines: Sequence[LabeledLine]) -> str:
    return compute_json_digest([(line.digest, line.text) for line in lines])[:16]


def validate_real_line_counts(real: Sequence[LabeledLine], seen_digests: Collection[str], config: LiftConfig) -> None:
    """Raise `UserError` unless each of `config.real_lines` is the size of a valid subset of `real`.

    A subset must contain all lines in `seen_digests`, which were used to generate the shards.
    """
    seen_count = sum(line.digest in seen_digests for line in real)
    for count in config.real_lines:
        if count > len(real):
            raise UserError(
                f"--real-lines (evaluation.real_lines) {count} exceeds the {len(real):,} real training lines; "
                f"use {len(real)} or fewer, or add lines to --real"
            )
        if count < seen_count:
            raise UserError(
                f"--real-lines (evaluation.real_lines) {count} is less than the {seen_count:,} real training lines "
                f"used to generate the shards, which would bias the CER; use {seen_count} or more, or regenerate the "
                "shards without --real and --styles"
            )


def plan_arms(real: Sequence[LabeledLine], synthetic_sets: Sequence[SyntheticSet], config: LiftConfig) -> list[Arm]:
    """Return the synthetic-only arms, then the real-only and mixed arms of each nested subset of `real`.

    All arms have the seed `config.seed`.
    """
    seen_digests = {digest for synthetic in synthetic_sets for digest in synthetic.real_images}
    validate_real_line_counts(real, seen_digests, config)
    shuffled = shuffle_lines(real, seen_digests)
    arms = [Arm(synthetic=synthetic, seed=config.seed) for synthetic in synthetic_sets]
    for count in sorted({*config.real_lines, len(real)} - {0}):
        subset = shuffled[:count]
        schedules = dict.fromkeys(config.schedules or [recommend_schedule(count, config.example_count)])
        arms.append(Arm(subset, seed=config.seed))
        arms += [
            Arm(subset, synthetic, schedule, config.seed) for synthetic in synthetic_sets for schedule in schedules
        ]
    return arms


def plan_pretrained_arms(arms: Sequence[Arm], unlabeled: Sequence[LabeledLine], config: LiftConfig) -> list[Arm]:
    """Return the counterparts of `arms` that start from the bundled recognizer, then those that also self-train.

    Synthetic-only arms get a counterpart only if there are no real lines. Only the largest mixes self-train.
    """
    steps, real_count = config.pretrained_steps, max(len(arm.real) for arm in arms)
    pretrained = []
    for arm in arms if steps else ():
        if arm.schedule and not config.schedules:
            arm = replace(arm, schedule=recommend_schedule(len(arm.real), steps * config.batch_size))
        if arm.real or not real_count:
            pretrained.append(replace(arm, fine_tuning_steps=steps))
    largest = [arm for arm in pretrained if arm.synthetic and len(arm.real) == real_count]
    return pretrained + [replace(arm, unlabeled=unlabeled) for arm in largest if unlabeled]


class BestValidationResult(BaseRecord):
    """The step with the lowest validation CER so far. The field names are keys of best.json."""

    step: int
    validation_cer: float
    too_narrow: int  # real lines skipped because the image has fewer CTC frames than the label requires


@dataclass(frozen=True, slots=True)
class ArmPredictions:
    """The predictions of an arm's best checkpoint."""

    best: BestValidationResult
    texts: list[str]
    checkpoint: Path


@dataclass(frozen=True, slots=True)
class ArmDirectory:
    """The directory that holds an arm's best checkpoint, training state and cached predictions."""

    path: Path

    @property
    def checkpoint(self) -> Path:
        """The directory of the best checkpoint."""
        return self.path / "reader"

    @property
    def is_trained(self) -> bool:
        """Whether `mark_trained` has been called."""
        return (self.path / "trained").exists()

    def mark_trained(self) -> None:
        """Record that training is complete."""
        write_atomically(self.path / "trained", "")

    def load_best_result(self) -> BestValidationResult | None:
        """Return the stored result, or None before the first validation."""
        path = self.path / "best.json"
        try:
            return BestValidationResult.model_validate_json(path.read_bytes()) if path.exists() else None
        except ValueError:
            raise self._create_corruption_error() from None

    def save_best_result(self, result: BestValidationResult) -> None:
        """Replace the stored result."""
        write_atomically(self.path / "best.json", result.model_dump_json())

    def predict(self, lines: Sequence[LabeledLine], device: str) -> ArmPredictions:
        """Recognize `lines` with the best checkpoint, or load the cached predictions for them."""
        path = self.path / f"readings-{_compute_lines_digest(lines)}.json"
        if not path.exists():
            from models.registry import load_recognizer

            texts = load_recognizer(self.checkpoint, device).predict_images([line.load_image() for line in lines])
            write_atomically(path, json.dumps(texts, ensure_ascii=False))
        with suppress(ValueError):
            if best := self.load_best_result():
                return ArmPredictions(best, json.loads(path.read_bytes()), self.checkpoint)
        raise self._create_corruption_error()

    def _create_corruption_error(self) -> UserError:
        return UserError(f"{self.path}: the arm directory is corrupt; delete it to train this arm again")
