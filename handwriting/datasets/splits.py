"""The deterministic train/test split that all commands share, with checks for duplicates across the two sides."""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from handwriting.datasets.labeled_line import THUMBNAIL_SHAPE, LabeledLine
from handwriting.datasets.loading import load_labeled_lines, load_lines
from handwriting.utils.errors import UserError
from handwriting.utils.storage import StoragePath

TEST_FRACTION = 0.2
MAX_TEST_FRACTION = 0.35

_WRITER_SPLIT_BOUNDS = (0.1, MAX_TEST_FRACTION)  # on the fraction of lines held out
_IMAGE_SPLIT_BOUNDS = (0.15, 0.25)
_SPLIT_SEED = b"inkmill split 1"  # independent of --seed, so that no run trains on another run's test lines
_MIN_IMAGES_FOR_UNBOUNDED_SPLIT = 50  # with fewer, the hash alone may give a fraction far from TEST_FRACTION

_MIN_DUPLICATE_CORRELATION = 0.9  # recompressed copies score 0.92 or more; different lines of one writer, under 0.7
_MAX_LOG_ASPECT_DIFFERENCE = 0.05
_COMPARISON_WINDOW = 1024  # comparing only neighbors in sort order keeps the cost linear in the line count

type LineGroups = Mapping[str, Sequence[LabeledLine]]  # by writer or by image digest

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Split:
    """The training and test lines of a dataset."""

    train: list[LabeledLine]
    test: list[LabeledLine]
    method: str  # a description for reports
    train_groups: Sequence[Sequence[LabeledLine]] = ()  # the indivisible units for cross-validation folds


def _compute_features(lines: Sequence[LabeledLine]) -> np.ndarray:
    """Return unit vectors of the thumbnails' mixed derivative, which ignores lighting, ruled lines and frames."""
    pixels = np.frombuffer(b"".join(line.signature.thumbnail for line in lines), np.uint8)
    thumbnails = pixels.reshape(-1, *THUMBNAIL_SHAPE).astype(np.float32)
    features = np.diff(np.diff(thumbnails, axis=1), axis=2).reshape(len(lines), -1)
    return np.asarray(features / np.linalg.norm(features, axis=1, keepdims=True).clip(1e-6))


def _find_similar_pairs(lines: Sequence[LabeledLine], order: Sequence[int]) -> Iterator[tuple[int, int]]:
    for start in range(0, len(order), _COMPARISON_WINDOW):
        indices = order[start : start + 2 * _COMPARISON_WINDOW]
        features = _compute_features([lines[index] for index in indices])
        log_aspects = np.log([lines[index].signature.aspect_ratio for index in indices])
        rows, columns = np.nonzero(features[:_COMPARISON_WINDOW] @ features.T >= _MIN_DUPLICATE_CORRELATION)
        is_match = (rows < columns) & (np.abs(log_aspects[rows] - log_aspects[columns]) <= _MAX_LOG_ASPECT_DIFFERENCE)
        yield from np.array(indices)[np.stack([rows, columns], axis=1)[is_match]].tolist()


def _find_originals(lines: Sequence[LabeledLine]) -> dict[str, LabeledLine]:
    """Map each digest to the line with the shortest name among its exact, recompressed and rescaled copies."""
    by_digest: dict[str, LabeledLine] = {}
    for line in sorted(lines, key=lambda line: (len(line.name), line.name, line.digest, line.writer)):
        by_digest.setdefault(line.digest, line)
    distinct = list(by_digest.values())
    aspect_order = sorted(range(len(distinct)), key=lambda index: distinct[index].signature.aspect_ratio)
    label_order = sorted(aspect_order, key=lambda index: distinct[index].text.casefold())
    pairs = [pair for order in (aspect_order, label_order) for pair in _find_similar_pairs(distinct, order)]
    if not pairs:
        return by_digest
    graph = coo_array((np.ones(len(pairs)), tuple(np.transpose(pairs))), shape=(len(distinct),) * 2)
    _, clusters = connected_components(graph, directed=False)
    originals: dict[int, LabeledLine] = {}
    return {line.digest: originals.setdefault(cluster, line) for line, cluster in zip(distinct, clusters, strict=True)}


def _hash_to_unit_interval(key: str) -> float:
    return int.from_bytes(hashlib.sha256(_SPLIT_SEED + key.encode()).digest()[:8]) / 2**64


def _group_lines(lines: Sequence[LabeledLine], originals: Mapping[str, LabeledLine], *, by_writer: bool) -> LineGroups:
    groups = defaultdict(list)
    for line in lines:
        original = originals[line.digest]
        groups[original.writer if by_writer and original.writer else original.digest].append(line)
    return groups


def _select_by_hash(groups: LineGroups) -> set[str]:
    """Select each key independently, so that adding lines never moves existing ones."""
    return {key for key in groups if _hash_to_unit_interval(key) < TEST_FRACTION}


def _select_within_bounds(groups: LineGroups, bounds: tuple[float, float]) -> set[str]:
    """Return `_select_by_hash` with the smallest correction that satisfies `bounds`, or an empty set if none does."""
    line_count, hash_selection = sum(map(len, groups.values())), _select_by_hash(groups)
    min_count, max_count = (fraction * line_count for fraction in bounds)
    selected, test_count = set(), 0
    for key in sorted(groups, key=_hash_to_unit_interval):
        is_needed = key in hash_selection or test_count < min_count
        if is_needed and test_count + len(groups[key]) <= max_count:
            selected.add(key)
            test_count += len(groups[key])
    return selected if test_count >= min_count else set()


def _select_images(groups: LineGroups) -> set[str]:
    is_large = len(groups) >= _MIN_IMAGES_FOR_UNBOUNDED_SPLIT
    selected = _select_by_hash(groups) if is_large else _select_within_bounds(groups, _IMAGE_SPLIT_BOUNDS)
    return {min(groups, key=_hash_to_unit_interval)} if not selected and len(groups) > 1 else selected


def split_lines(lines: Sequence[LabeledLine], seen_digests: Collection[str] = ()) -> Split:
    """Hold out about a fifth of `lines`, by writer if possible.

    A writer or image with a line in `seen_digests`, which a stored run was adapted to, stays in the training split.
    If that would leave no test line, the split is returned unchanged for `check_no_overlap` to report.
    """
    originals = _find_originals(lines)
    writers = {line.writer for line in lines}
    has_several_writers = len(writers - {""}) > 1
    groups = _group_lines(lines, originals, by_writer=True)
    if has_several_writers and (test_keys := _select_within_bounds(groups, _WRITER_SPLIT_BOUNDS)):
        method = "split by writer where one is named, so writers may overlap" if "" in writers else "split by writer"
    else:
        groups = _group_lines(lines, originals, by_writer=False)
        test_keys = _select_images(groups)
        reason = " because no set of writers has about a fifth of the lines" if has_several_writers else ""
        method = f"split by image{reason}, so writers may overlap"
    seen = set(seen_digests)
    test_keys = {key for key in test_keys if seen.isdisjoint(line.digest for line in groups[key])} or test_keys
    test_digests = {line.digest for key in test_keys for line in groups[key]}
    return Split(
        train=[line for line in lines if line.digest not in test_digests],
        test=[line for line in lines if line.digest in test_digests],
        method=method,
        train_groups=[groups[key] for key in sorted(groups.keys() - test_keys, key=_hash_to_unit_interval)],
    )


def shuffle_lines(lines: Sequence[LabeledLine], first_digests: Collection[str] = ()) -> list[LabeledLine]:
    """Sort by hash, so that all commands take the same first N lines. Lines in `first_digests` come first."""
    return sorted(
        lines, key=lambda line: (line.digest not in first_digests, hashlib.sha256(line.digest.encode()).digest())
    )


def check_no_overlap(test: Sequence[LabeledLine], used_digests: Collection[str], used_by: str) -> None:
    """Raise `UserError` if a `test` image is in `used_digests`. `used_by` names their source in the message."""
    if leaked := [line for line in test if line.digest in used_digests]:
        raise UserError(
            f"{leaked[0].source}: this test image also occurs in {used_by} ({len(leaked)} of {len(test)} do); "
            "remove them from one side"
        )


def exclude_copies(lines: Sequence[LabeledLine], others: Sequence[LabeledLine]) -> list[LabeledLine]:
    """Return `lines` without the exact, recompressed and rescaled copies of images in `others`."""
    if not (lines and others):
        return list(lines)
    originals = _find_originals([*lines, *others])
    excluded_digests = {originals[line.digest].digest for line in others}
    return [line for line in lines if originals[line.digest].digest not in excluded_digests]


def _drop_near_duplicates(lines: Sequence[LabeledLine], test: Sequence[LabeledLine]) -> list[LabeledLine]:
    """Log and drop the near-duplicates of `test` images. Exact copies remain for `check_no_overlap` to report."""
    if not (lines and test):
        return list(lines)
    originals = _find_originals([*lines, *test])
    test_by_original = {originals[line.digest].digest: line for line in test}
    test_digests, remaining = {line.digest for line in test}, []
    for line in lines:
        if (match := test_by_original.get(originals[line.digest].digest)) and line.digest not in test_digests:
            logger.warning("%s: skipped as a near-duplicate of the test image %s.", line.source, match.name)
        else:
            remaining.append(line)
    return remaining


def load_split(
    real: StoragePath | None,
    real_test: StoragePath | None,
    *,
    skip_bad_rows: bool = False,
    seen_digests: Collection[str] = (),
) -> Split:
    """Load the --real and --real-test datasets. Without `real_test`, apply `split_lines` to `real`."""
    lines = load_labeled_lines(real, "train", skip_bad_rows=skip_bad_rows) if real else []
    if real_test:
        test = load_labeled_lines(real_test, "test", skip_bad_rows=skip_bad_rows)
        check_no_overlap(test, {line.digest for line in lines}, f"the training data, {real}")
        train = _drop_near_duplicates(lines, test)
        if lines and not train:
            raise UserError(f"{real}: every image is a copy of one in {real_test}; use other lines for training")
        return Split(train, test, "test lines given separately")
    split = split_lines(lines, seen_digests)
    if not (split.train and split.test):
        raise UserError(f"{real}: too few distinct images to split; add lines, or pass --real-test")
    logger.info(f"Holding out {len(split.test):,} of {len(lines):,} lines for testing ({split.method}).")
    return split


def load_style_lines(path: StoragePath, *, exclude_test_split: bool, skip_bad_rows: bool = False) -> list[LabeledLine]:
    """Load style references. `exclude_test_split` drops the images and writers that `load_split` would hold out."""
    lines = load_lines(path, "train", skip_bad_rows=skip_bad_rows)
    if not (exclude_test_split and (labeled_lines := [line for line in lines if line.text])):
        return lines
    split = split_lines(labeled_lines)
    test_digests = {line.digest for line in split.test}
    test_writers = {line.writer for line in split.test} - {line.writer for line in split.train} - {""}
    lines = [line for line in lines if line.digest not in test_digests and line.writer not in test_writers]
    return _drop_near_duplicates(lines, split.test)
