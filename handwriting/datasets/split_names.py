"""Recognizes a dataset's predefined train, validation and test splits by the names of directories, files or rows."""

import logging
import re
import unicodedata
from collections.abc import Sequence
from itertools import takewhile
from pathlib import PureWindowsPath
from typing import Literal

from handwriting.utils.errors import UserError

TargetSplit = Literal["train", "test"]

HELD_OUT_SPLITS = ("test", "validation")

_SPLIT_PATTERNS = {
    split_name: re.compile(rf"(?<![a-z])(?:{synonyms})(?:set|data|images|imgs|lines|words)?(?![a-z])")
    for split_name, synonyms in {
        "train": "train|training|trainval",
        "test": r"test[ab]?|testing|(?:hold|held)[\W_]?out",
        "validation": "val|valid|validate|validation|dev|eval|evaluation",
    }.items()
}

logger = logging.getLogger(__name__)


def parse_split_name(name: str) -> str:
    """Return "train", "test" or "validation", or "" if `name` matches none, or matches both "train" and "test"."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", name)).lower()
    matches = [split_name for split_name, pattern in _SPLIT_PATTERNS.items() if pattern.search(words)]
    return matches[0] if matches and matches[:2] != ["train", "test"] else ""


def get_path_split(components: Sequence[str]) -> str:
    """Return the split of the deepest path component that names one, or ""."""
    return next(filter(None, map(parse_split_name, reversed(components))), "")


def get_directory_splits(file_names: Sequence[str]) -> list[str]:
    """Return the split of each file's directory, ignoring their common prefix, such as /home/dev."""
    directories = [PureWindowsPath(name).parent.parts for name in file_names]
    unique_paths = set(directories)
    prefix_length = len(list(takewhile(lambda names: len(set(names)) == 1, zip(*unique_paths, strict=False))))
    split_by_directory = {directory: get_path_split(directory[prefix_length:]) for directory in unique_paths}
    return [split_by_directory[directory] for directory in directories]


def _format_splits(split_names: set[str]) -> str:
    return " and ".join(
        f"the '{name}' rows" if name else "the rows without a split" for name in sorted(split_names)[:5]
    )


def select_split[Item](
    items: Sequence[Item], split_names: Sequence[str], target: TargetSplit, source: object
) -> Sequence[Item]:
    """Return the items of the `target` split. `split_names` has each item's split, an unknown name, or ""."""
    available = set(split_names)
    if available.isdisjoint(_SPLIT_PATTERNS) or (len(available) == 1 and (target, *available) != ("train", "test")):
        return items
    if target == "test":
        selected = {next((name for name in HELD_OUT_SPLITS if name in available), "test")}
    else:  # if "train" exists, an unknown name is probably a test split
        selected = {"train", ""} if "train" in available else available.difference(HELD_OUT_SPLITS)
    if available.isdisjoint(selected):
        raise UserError(
            f"{source}: has no {target} split, only {_format_splits(available)}; "
            f"pass the file or directory to read, or mark its {target} rows as '{target}'"
        )
    if skipped := available - selected:
        logger.warning("%s: reading %s, not %s.", source, _format_splits(available & selected), _format_splits(skipped))
    return [item for item, name in zip(items, split_names, strict=True) if name in selected]
