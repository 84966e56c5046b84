"""Run a lift experiment: plan the folds and arms, check for test leakage, train, score and write the result."""

import logging
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import batched, chain, islice
from pathlib import Path

import numpy as np

from handwriting.datasets.labeled_line import LabeledLine
from handwriting.datasets.splits import MAX_TEST_FRACTION, Split, check_no_overlap, exclude_copies, shuffle_lines
from handwriting.datasets.synthetic import SyntheticSet, list_synthetic_sets
from handwriting.unicode import decompose
from handwriting.utils.locking import lock_directory
from handwriting.utils.storage import StoragePath
from models.checkpoint import get_bundled_checkpoint, read_config_file
from ocr_eval.arms import Arm, ArmDirectory, ArmPredictions, plan_arms, plan_pretrained_arms, validate_real_line_counts
from ocr_eval.config import ArmTrainingConfig, LiftConfig
from ocr_eval.error_analysis import find_ngram_overlap, find_top_confusions, find_worst_lines
from ocr_eval.metrics import (
    MIN_TEST_LINES,
    Estimate,
    compute_bootstrap_rates,
    compute_cer,
    compute_estimates,
    count_errors,
)
from ocr_eval.parallel import train_arms
from ocr_eval.report import check_output_directory, write_labeling_candidates, write_outputs
from ocr_eval.results import (
    MIXED,
    PRETRAINED_PREFIX,
    REAL_ONLY,
    SELF_TRAINED_SUFFIX,
    SYNTHETIC_ONLY,
    ArmResult,
    LiftResult,
    RunResult,
    recommend_arm,
)

logger = logging.getLogger(__name__)

_MAX_UNLABELED_LINES = 5000  # each round of self-training transcribes all of them
_SCRIPT_SAMPLE_LINES = 500
_MIN_KNOWN_SYMBOL_FRACTION = 0.9
_MAX_FOLDS = 5
_TARGET_TEST_LINES = 50  # no folds are added beyond this, because each fold trains every arm again
_VALIDATION_FRACTION = 0.3
_MAX_VALIDATION_LINES = 120


def measure_lift(
    run_directories: Sequence[StoragePath],
    split: Split,
    config: LiftConfig,
    output_directory: Path,
    device: str,
    *,
    unlabeled: Sequence[LabeledLine] = (),
    max_workers: int | None = None,
) -> LiftResult:
    """Compare recognizers trained on `split.train`, on the shards in `run_directories`, and on both.

    `unlabeled` images add a self-training arm.
    Trained arms are cached in `output_directory`. The reports and the recommended checkpoint there are replaced.
    """
    with lock_directory(output_directory):
        check_output_directory(output_directory)
        synthetic_sets = _open_synthetic_sets(run_directories, config)
        seen_digests = {digest for synthetic in synthetic_sets for digest in synthetic.real_images}
        validate_real_line_counts(split.train, seen_digests, config)
        folds = plan_folds(split, seen_digests, max(config.real_lines, default=0))
        test = _join_test_lines(folds)
        texts_by_set = {synthetic.name: _load_checked_texts(synthetic, test) for synthetic in synthetic_sets}
        validation: list[LabeledLine] = []
        if len(synthetic_sets) > 1 and not split.train:
            validation, folds[0] = _split_off_validation(split)
            test = _join_test_lines(folds)
        split_description = folds[0].method
        if len(folds) > 1:
            logger.info("Only %d test lines; cross-validating every arm over %d folds.", len(split.test), len(folds))
            split_description += f"; {len(folds)} cross-validation folds"

        unlabeled = select_unlabeled_lines(unlabeled, [*split.train, *split.test])
        arms_by_fold = [plan_arms(fold.train, synthetic_sets, config) for fold in folds]
        if _can_fine_tune(chain(*texts_by_set.values()), split.test + test, config, has_unlabeled=bool(unlabeled)):
            arms_by_fold = [arms + plan_pretrained_arms(arms, unlabeled, config) for arms in arms_by_fold]
        arms = list(zip(*arms_by_fold, strict=True))
        train = partial(train_arms, output_directory=output_directory, device=device, max_workers=max_workers)
        predictions = _train_and_predict(arms, folds, validation, config, train, device)
        arm_results = _score_arms(arms, predictions, folds, texts_by_set)
        recommended, recommendation = recommend_arm(arm_results)
        best_run = min(predictions[arm_results.index(recommended)], key=lambda run: run.best.validation_cer)
        labels = tuple(line.text for line in test)
        result = LiftResult(
            settings=config,
            split=split_description,
            real_lines_behind_shards=sum(line.digest in seen_digests for line in split.train),
            test_names=tuple(line.name for line in test),
            test_labels=labels,
            arms=tuple(arm_results),
            recommendation=recommendation,
            worst_lines=tuple(find_worst_lines(labels, best_run.texts)),
            confusions=tuple(find_top_confusions(labels, best_run.texts)),
        )
        write_outputs(result, test, best_run.checkpoint, output_directory)
        if any(fold_arms[0].unlabeled for fold_arms in arms):
            write_labeling_candidates(unlabeled, output_directory, device)
        return result


def self_train(
    run_directory: StoragePath,
    unlabeled: Sequence[LabeledLine],
    config: LiftConfig,
    output_directory: Path,
    device: str,
) -> bool:
    """Fine-tune the bundled recognizer on a run and on `unlabeled`, and save it. Return whether that was possible."""
    with lock_directory(output_directory):
        check_output_directory(output_directory)
        synthetic = _open_synthetic_sets([run_directory], config)[0]
        if not _can_fine_tune((line.text for line in synthetic), [], config, has_unlabeled=True):
            return False
        unlabeled = select_unlabeled_lines(unlabeled, [])
        arm = plan_pretrained_arms([Arm(synthetic=synthetic, seed=config.seed)], unlabeled, config)[-1]
        [directory] = train_arms([arm], config.arm_config, output_directory, device)
        write_outputs(None, [], directory.checkpoint, output_directory)
        write_labeling_candidates(unlabeled, output_directory, device)
        return True


def select_unlabeled_lines(lines: Sequence[LabeledLine], labeled: Sequence[LabeledLine]) -> list[LabeledLine]:
    """Return distinct images of `lines`, without their labels and without any copy of a `labeled` image."""
    distinct = shuffle_lines(list({line.digest: line for line in exclude_copies(lines, labeled)}.values()))
    if len(distinct) > _MAX_UNLABELED_LINES:
        logger.info(f"Self-training uses {_MAX_UNLABELED_LINES:,} of the {len(distinct):,} unlabeled images.")
    return [replace(line, text="") for line in distinct[:_MAX_UNLABELED_LINES]]


def _can_fine_tune(
    texts: Iterable[str], test: Sequence[LabeledLine], config: LiftConfig, *, has_unlabeled: bool
) -> bool:
    """Return whether the bundled recognizer suits `texts` and can be tested on `test`. If not, log why."""
    metadata = read_config_file(get_bundled_checkpoint("recognizer"), "reader")
    symbols = decompose("".join(islice(texts, _SCRIPT_SAMPLE_LINES)))
    if not config.pretrained_steps:
        obstacle = "--fine-tuning-steps (evaluation.fine_tuning_steps) is 0"
    elif sum(symbol in metadata.config["symbols"] for symbol in symbols) < _MIN_KNOWN_SYMBOL_FRACTION * len(symbols):
        obstacle = "the bundled recognizer does not know this script"
    elif not set(metadata.training.real_images).isdisjoint(line.digest for line in test):
        obstacle = "the bundled recognizer was trained on some of the test images"
    else:
        return True
    if has_unlabeled:
        logger.warning("The unlabeled images are not used for self-training, because %s.", obstacle)
    elif config.pretrained_steps:
        logger.info("There are no pretrained arms, because %s.", obstacle)
    return False


def _open_synthetic_sets(directories: Sequence[StoragePath], config: LiftConfig) -> list[SyntheticSet]:
    line_limit = max(config.steps, config.pretrained_steps) * config.batch_size
    names = [directory.absolute().name for directory in directories]
    if len(set(names)) < len(names):
        names = list(map(str, directories))
    return [
        synthetic
        for directory, name in zip(directories, names, strict=True)
        for synthetic in list_synthetic_sets(directory, name, line_limit, by_generator=config.by_generator)
    ]


def _load_checked_texts(synthetic: SyntheticSet, test: Sequence[LabeledLine]) -> list[str]:
    """Return the labels of `synthetic`. Raise `UserError` if it contains or was generated from an image of `test`."""
    directory = synthetic.shards[0].parent
    check_no_overlap(test, synthetic.real_images, f"the styles, weights or adaptation used to generate {directory}")
    digests, texts = zip(*((line.digest, line.text) for line in synthetic), strict=True)
    check_no_overlap(test, set(digests), f"the shards in {directory}")
    return list(texts)


def _count_distinct_images(lines: Sequence[LabeledLine]) -> int:
    return len({line.digest for line in lines})


def _join_test_lines(folds: Sequence[Split]) -> list[LabeledLine]:
    return [line for fold in folds for line in fold.test]


def plan_folds(split: Split, seen_digests: Collection[str], min_train_count: int = 0) -> list[Split]:
    """Return `split` and, if it has too few test lines, the additional folds of a cross-validation.

    No added fold tests on a group with a line in `seen_digests`, or trains on `min_train_count` lines or fewer.
    """
    if _count_distinct_images(split.test) >= MIN_TEST_LINES:
        return [split]
    lines, seen = [*split.train, *split.test], set(seen_digests)
    max_test_count = MAX_TEST_FRACTION * len(lines)
    test_sets: list[list[LabeledLine]] = [[] for _ in range(_MAX_FOLDS - 1)]
    for group in sorted(split.train_groups, key=len, reverse=True):
        smallest = min(test_sets, key=len)
        if len(smallest) + len(group) <= max_test_count and seen.isdisjoint(line.digest for line in group):
            smallest += group
    folds = [split]
    for test in filter(None, test_sets):
        if _count_distinct_images(_join_test_lines(folds)) < _TARGET_TEST_LINES:
            test_digests = {line.digest for line in test}
            folds.append(Split([line for line in lines if line.digest not in test_digests], test, split.method))
    has_enough_test_lines = _count_distinct_images(_join_test_lines(folds)) >= MIN_TEST_LINES
    return folds if has_enough_test_lines and all(len(fold.train) > min_train_count for fold in folds) else [split]


def _split_off_validation(split: Split) -> tuple[list[LabeledLine], Split]:
    """Move some test lines to a validation set, for comparing synthetic sets when `split.train` is empty."""
    digests = list(dict.fromkeys(line.digest for line in shuffle_lines(split.test)))
    selected = set(digests[: min(round(_VALIDATION_FRACTION * len(digests)), _MAX_VALIDATION_LINES)])
    validation = [line for line in split.test if line.digest in selected]
    test = [line for line in split.test if line.digest not in selected]
    return validation, Split(split.train, test, f"{split.method}, excluding {len(validation):,} validation lines")


def _train_and_predict(
    arms: Sequence[Sequence[Arm]],
    folds: Sequence[Split],
    validation: Sequence[LabeledLine],
    config: LiftConfig,
    train: Callable[[Sequence[Arm], ArmTrainingConfig], list[ArmDirectory]],
    device: str,
) -> list[tuple[ArmPredictions, ...]]:
    """Train `arms`, indexed [arm][fold], with every seed. Return their predictions, indexed [arm][seed]."""
    seeded_arms = [
        replace(arm, seed=arm.seed + offset)
        for fold_arms in arms
        for offset in range(config.seeds)
        for arm in fold_arms
    ]
    directories = train(seeded_arms, config.arm_config)
    predictions = [
        _predict_folds(fold_directories, folds, validation, device)
        for fold_directories in batched(directories, len(folds), strict=True)
    ]
    return list(batched(predictions, config.seeds, strict=True))


def _predict_folds(
    directories: Sequence[ArmDirectory], folds: Sequence[Split], validation: Sequence[LabeledLine], device: str
) -> ArmPredictions:
    """Concatenate one run's predictions over `folds`. Use the first fold's checkpoint, validated on `validation`."""
    by_fold = [directory.predict(fold.test, device) for directory, fold in zip(directories, folds, strict=True)]
    best = by_fold[0].best
    if validation:
        cer = compute_cer([line.text for line in validation], directories[0].predict(validation, device).texts)
        best = best.model_copy(update={"validation_cer": cer})
    return ArmPredictions(best, [text for predictions in by_fold for text in predictions.texts], by_fold[0].checkpoint)


def _compute_mean_rates(labels: Sequence[str], runs: Sequence[ArmPredictions]) -> dict[str, np.ndarray]:
    rates_by_run = [compute_bootstrap_rates(list(map(count_errors, labels, run.texts, strict=True))) for run in runs]
    return {name: np.mean([rates[name] for rates in rates_by_run], axis=0) for name in rates_by_run[0]}


def _count_text_overlap(fold_arms: Sequence[Arm], folds: Sequence[Split], synthetic_texts: Sequence[str]) -> int:
    overlap_count = 0
    for arm, fold in zip(fold_arms, folds, strict=True):
        training_texts = chain((line.text for line in arm.real), synthetic_texts)
        overlap_count += len(find_ngram_overlap([line.text for line in fold.test], training_texts))
    return overlap_count


def _format_arm_name(arm: Arm) -> str:
    name = MIXED if arm.schedule else SYNTHETIC_ONLY if arm.synthetic else REAL_ONLY
    return f"{PRETRAINED_PREFIX if arm.fine_tuning_steps else ''}{name}{SELF_TRAINED_SUFFIX if arm.unlabeled else ''}"


def _score_arms(
    arms: Sequence[Sequence[Arm]],
    predictions: Sequence[Sequence[ArmPredictions]],
    folds: Sequence[Split],
    texts_by_set: Mapping[str, Sequence[str]],
) -> list[ArmResult]:
    """Score each arm on the test lines of all folds. Report the line counts and schedule of its first fold."""
    test = _join_test_lines(folds)
    labels, with_intervals = [line.text for line in test], _count_distinct_images(test) >= MIN_TEST_LINES
    rates_by_arm = [_compute_mean_rates(labels, runs) for runs in predictions]
    baselines = {
        (len(arm.real), arm.fine_tuning_steps): rates
        for (arm, *_), rates in zip(arms, rates_by_arm, strict=True)
        if not arm.synthetic
    }

    def compute_change(arm: Arm, rates: Mapping[str, np.ndarray], fine_tuning_steps: int) -> dict[str, Estimate] | None:
        if not (baseline := baselines.get((len(arm.real) or len(folds[0].train), fine_tuning_steps))):
            return None
        return compute_estimates({name: rates[name] - baseline[name] for name in rates}, with_intervals=with_intervals)

    results = []
    for fold_arms, runs, rates in zip(arms, predictions, rates_by_arm, strict=True):
        arm = fold_arms[0]
        synthetic_texts = texts_by_set[arm.synthetic.name] if arm.synthetic else ()
        run_results = tuple(
            RunResult(
                seed=seed,
                best_step=run.best.step,
                validation_cer=run.best.validation_cer,
                cer=compute_cer(labels, run.texts),
                readings=tuple(run.texts),
            )
            for seed, run in enumerate(runs, arm.seed)
        )
        results.append(
            ArmResult(
                name=_format_arm_name(arm),
                real_lines=len(arm.real),
                synthetic_set=arm.synthetic.name if arm.synthetic else "",
                synthetic_lines=len(synthetic_texts),
                schedule=arm.schedule,
                too_narrow=runs[0].best.too_narrow,
                shared_wording=_count_text_overlap(fold_arms, folds, synthetic_texts),
                rates=compute_estimates(rates, with_intervals=with_intervals),
                change=compute_change(arm, rates, arm.fine_tuning_steps) if arm.synthetic else None,
                total_change=compute_change(arm, rates, 0) if arm.fine_tuning_steps else None,
                unlabeled_lines=len(arm.unlabeled),
                runs=run_results,
            )
        )
    return results
