"""Train the recognizer of one arm, and keep the checkpoint with the lowest validation CER."""

import json
import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, count, islice
from pathlib import Path
from typing import Any, NamedTuple

import torch

from handwriting.datasets.labeled_line import LabeledLine
from handwriting.datasets.mixing import cycle_shuffled, mix_lines
from handwriting.datasets.splits import shuffle_lines
from handwriting.types import InkMask
from handwriting.utils.errors import UserError
from handwriting.utils.rng import create_rng
from handwriting.utils.storage import create_writable_directory, write_atomically
from models.checkpoint import get_bundled_checkpoint
from models.data.distortions import distort_line
from models.device import choose_device
from models.optimization import OptimizationConfig, TrainingLimits
from models.recognizer.base import Recognizer
from models.recognizer.ctc import CrnnRecognizer, CtcConfig, CtcRecognizer, collect_symbols
from models.training.dataset import SeededBatchDataset, count_skipped_examples
from models.training.trainer import Progress, Trainer, create_accelerator
from ocr_eval.arms import Arm, ArmDirectory, BestValidationResult
from ocr_eval.config import BUNDLED_RECOGNIZER, ArmTrainingConfig
from ocr_eval.metrics import compute_cer

_VALIDATION_FRACTION = 0.1
_MAX_VALIDATION_LINES = 120
_VALIDATION_COUNT = 10
_MIN_LINES_FOR_EARLY_VALIDATION = 50  # with fewer, the CER is so noisy that only the last two validations run
_MAX_CACHED_INK_MASKS = 30_000  # about 0.8 GB
_SAVE_INTERVAL_SECONDS = 60

# Self-training: the fraction of the run after which the images are labeled anew, and the most confident fraction kept.
_PSEUDO_LABEL_ROUNDS = ((0.25, 0.5), (0.5, 0.7), (0.75, 0.85))
_PSEUDO_LABELED_FRACTION = 0.5  # of the examples, once there are `_FULL_PSEUDO_LABEL_COUNT` pseudo-labels
_FULL_PSEUDO_LABEL_COUNT = 100
_MIN_PSEUDO_LABEL_CONFIDENCE = 0.5
_FINE_TUNING_LEARNING_RATE = 1e-3

_SMALL_CRNN = {"height": 40, "channels": (48, 64, 96), "hidden": 96, "layers": 1}
_STANDARD_CRNN = {"height": 40, "channels": (48, 64, 96), "levels": True, "dropout": 0.15}
# Config fields and distortion strength by preset. Larger models overfit sooner, so they get stronger distortion.
_CRNN_PRESETS: dict[str, tuple[dict[str, Any], float]] = {
    "plain": (_SMALL_CRNN, 1),
    "small": (_SMALL_CRNN | {"levels": True}, 1),
    "standard": (_STANDARD_CRNN, 1.3),
    "large": (_STANDARD_CRNN | {"channels": (48, 80, 128), "hidden": 160}, 1.5),
}

type ProgressCallback = Callable[[int, float], None]  # receives the step and the mean seconds per step


class RecognizerSpec(NamedTuple):
    """A recognizer before training, and its training hyperparameters."""

    model: Recognizer
    optimization: OptimizationConfig
    distortion_strength: float


def build_recognizer(config: ArmTrainingConfig, texts: Iterable[str]) -> RecognizerSpec:
    """Build a CRNN whose alphabet covers `texts`, initialized from torch's global RNG, or load pretrained weights."""
    if config.reader == BUNDLED_RECOGNIZER:
        bundled = CtcRecognizer.load(get_bundled_checkpoint("recognizer"))
        optimization = OptimizationConfig(config.batch_size, _FINE_TUNING_LEARNING_RATE, weight_decay=0.05)
        return RecognizerSpec(
            bundled.extend_alphabet(chain.from_iterable(texts)), optimization, distortion_strength=1.3
        )
    if config.reader in _CRNN_PRESETS:
        fields, distortion_strength = _CRNN_PRESETS[config.reader]
        model = CrnnRecognizer(CtcConfig(symbols=collect_symbols(texts), **fields))
        weight_decay = min(0.3, 10 / config.steps**0.5)  # a short run needs more to decay its earliest updates
        optimization = OptimizationConfig(config.batch_size, learning_rate=7e-3, weight_decay=weight_decay)
        return RecognizerSpec(model, optimization, distortion_strength)
    from models.recognizer.trocr import TrOcr  # imported lazily because transformers is slow to import

    optimization = OptimizationConfig(config.batch_size, learning_rate=3e-5, use_muon=False)
    return RecognizerSpec(TrOcr.from_pretrained(config.reader), optimization, distortion_strength=1)


class ArmDataset:
    """The training batches and validation examples of an arm.

    Validation lines are held out from the arm's real lines, or from its synthetic lines if it has no real ones.
    An arm with fewer than six lines validates on its training lines.
    """

    def __init__(
        self, arm: Arm, config: ArmTrainingConfig, model: Recognizer, distortion_strength: float, directory: Path
    ) -> None:
        self._directory = directory
        self._arm, self._config, self._model, self._distortion_strength = arm, config, model, distortion_strength
        self._ink_mask_cache: dict[tuple[str, int], InkMask] = {}
        candidates = list(arm.real or islice(arm.synthetic or (), round(_MAX_VALIDATION_LINES / _VALIDATION_FRACTION)))
        held_out_count = min(round(_VALIDATION_FRACTION * len(candidates)), _MAX_VALIDATION_LINES)
        held_out = shuffle_lines(candidates)[:held_out_count]
        self._held_out_names = {line.name for line in held_out}
        self.validation_examples = [(self._load_ink_mask(line), line.text) for line in held_out or candidates]

        real = [line for line in arm.real if line not in held_out]
        self._real = [line for line in real if model.can_fit_label(self._load_ink_mask(line), line.text)]
        self.too_narrow_count = len(real) - len(self._real)
        if real and not self._real:
            raise UserError(
                f"{real[0].source}: this image and all other training images are too narrow for their labels; "
                "each image must contain a single line of text"
            )

    def _load_ink_mask(self, line: LabeledLine) -> InkMask:
        if (ink_mask := self._ink_mask_cache.get(key := (line.source, hash(line.encoded)))) is None:
            ink_mask = self._model.preprocess(line.load_image())
            if len(self._ink_mask_cache) < _MAX_CACHED_INK_MASKS:
                self._ink_mask_cache[key] = ink_mask
        return ink_mask

    def _load_pseudo_labeled_lines(self, round_index: int) -> list[LabeledLine]:
        """Label the unlabeled images with the current weights. The labels are stored, so that resuming is exact."""
        model, lines = self._model, self._arm.unlabeled
        if not (path := self._directory / f"pseudo-labels-{round_index}.json").exists():
            assert isinstance(model, CtcRecognizer)
            was_training = model.training
            predictions = model.eval().predict_with_confidence(list(map(self._load_ink_mask, lines)))
            model.train(was_training)
            write_atomically(path, json.dumps(predictions))
        ranked = sorted(zip(json.loads(path.read_bytes()), lines, strict=True), key=lambda pair: -pair[0][1])
        confident = ranked[: math.ceil(_PSEUDO_LABEL_ROUNDS[round_index][1] * len(ranked))]
        return [
            replace(line, text=text)
            for (text, confidence), line in confident
            if confidence >= _MIN_PSEUDO_LABEL_CONFIDENCE
        ]

    def _iterate_lines(self) -> Iterator[LabeledLine]:
        labeled, rng = self._iterate_labeled_lines(), create_rng(self._arm.seed, "self-training")
        rounds = enumerate(_PSEUDO_LABEL_ROUNDS if self._arm.unlabeled else ())
        round_by_start = {round(start * self._config.example_count): index for index, (start, _) in rounds}
        pseudo_labeled, fraction = labeled, 0.0
        for example_index in count():
            if example_index in round_by_start:
                lines = self._load_pseudo_labeled_lines(round_by_start[example_index])
                pseudo_labeled = cycle_shuffled(lines, rng)
                fraction = _PSEUDO_LABELED_FRACTION * min(1, len(lines) / _FULL_PSEUDO_LABEL_COUNT)
            yield next(pseudo_labeled if rng.random() < fraction else labeled)

    def _iterate_labeled_lines(self) -> Iterator[LabeledLine]:
        arm = self._arm
        real = cycle_shuffled(self._real, create_rng(arm.seed, "real order"))
        if not arm.synthetic:
            return real
        excluded_names = () if arm.real else self._held_out_names
        synthetic = arm.synthetic.iterate_epochs(create_rng(arm.seed, "synthetic order"), excluded_names)
        if not arm.schedule:
            return synthetic
        # Pseudo-labeled lines take part of the run, and the schedule must still reach its end.
        labeled_fraction = 1 - _PSEUDO_LABELED_FRACTION * (1 - _PSEUDO_LABEL_ROUNDS[0][0]) if arm.unlabeled else 1
        labeled_count = round(labeled_fraction * self._config.example_count)
        return mix_lines(real, synthetic, arm.schedule, labeled_count, create_rng(arm.seed, "mix"))

    def iterate_batches(self, first_batch_index: int, *, pin_memory: bool) -> Iterator[Any]:
        """Yield the batches from `first_batch_index` on. A batch depends only on its index, so resuming is exact."""
        batch_size, strength = self._config.batch_size, self._distortion_strength
        lines = islice(self._iterate_lines(), count_skipped_examples(first_batch_index, batch_size), None)
        dataset = SeededBatchDataset(
            sample_examples=lambda rng: (
                (distort_line(self._load_ink_mask(line), strength, rng), line.text) for line in lines
            ),
            create_block_rng=partial(create_rng, self._arm.seed, "distortion"),
            batch_size=batch_size,
            get_size=lambda example: example[0].shape[1],
            collate=self._model.collate,
        )
        return dataset.iterate(first_batch_index, pin_memory=pin_memory)


def train_arm(
    arm: Arm, config: ArmTrainingConfig, directory: ArmDirectory, device: str, on_progress: ProgressCallback
) -> None:
    """Train `arm`, resuming from the state in `directory` if there is one.

    If `on_progress` raises `KeyboardInterrupt`, the state is saved before the exception propagates.
    """
    config = arm.resolve_config(config)
    create_writable_directory(directory.path)
    torch.manual_seed(arm.seed)
    texts = (line.text for line in chain(arm.real, arm.synthetic or ()))
    model, optimization, distortion_strength = build_recognizer(config, texts)
    real_images = tuple(sorted(arm.real_images.union(model.history.real_images)))
    model.history = model.history.model_copy(update={"real_images": real_images})
    dataset = ArmDataset(arm, config, model, distortion_strength, directory.path)
    ink_masks, labels = zip(*dataset.validation_examples, strict=True)
    accelerator = create_accelerator(choose_device(device))
    limits = TrainingLimits(steps=config.steps)
    trainer = Trainer(
        model, optimization, limits, accelerator, state_directory=directory.path, run_id=directory.path.name
    )
    best, last_save_time = directory.load_best_result(), time.monotonic()
    interval = math.ceil(config.steps / _VALIDATION_COUNT)
    # Synthetic validation lines cannot measure what self-training gains, so they must not stop it early.
    can_stop_early = len(labels) >= _MIN_LINES_FOR_EARLY_VALIDATION and bool(arm.real or not arm.unlabeled)
    first_validation_step = 0 if can_stop_early else config.steps - interval

    def handle_progress(progress: Progress) -> None:
        nonlocal best, last_save_time
        if (progress.step % interval == 0 and progress.step >= first_validation_step) or progress.is_finished:
            cer = compute_cer(labels, model.predict(ink_masks))
            if best is None or cer <= best.validation_cer:
                best = BestValidationResult(step=progress.step, validation_cer=cer, too_narrow=dataset.too_narrow_count)
                create_writable_directory(directory.checkpoint)
                model.save(directory.checkpoint)
                directory.save_best_result(best)
        if progress.is_finished:
            directory.mark_trained()
        elif time.monotonic() - last_save_time > _SAVE_INTERVAL_SECONDS:
            trainer.save_state()
            last_save_time = time.monotonic()
        try:
            on_progress(progress.step, 60 * progress.minutes / progress.step)
        except KeyboardInterrupt:
            if not progress.is_finished:
                trainer.save_state()
                raise

    iterate_batches = partial(dataset.iterate_batches, pin_memory=accelerator.device.type == "cuda")
    trainer.fit(iterate_batches, handle_progress, report_seconds=1, report_steps=interval)
