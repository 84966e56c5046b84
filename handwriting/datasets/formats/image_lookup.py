"""Finds the image files that a label file refers to, and excludes inkmill's output from a dataset's files."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from fnmatch import fnmatch
from functools import cache
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from handwriting.datasets.shards import SHARD_PATTERN
from handwriting.datasets.split_names import get_path_split, parse_split_name
from handwriting.image.io import is_image_name
from handwriting.utils.errors import UserError
from handwriting.utils.storage import FileRange, StoragePath, list_files, list_names

_IMAGE_DIRECTORY_NAMES = ("images", "image", "imgs", "img", "jpg", "png", "tif")
_MAX_PROBED_NAMES = 200
_ABSOLUTE_NAME = re.compile(r"[/\\~]|[A-Za-z][\w+]*:[/\\]")
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")  # Label Studio adds it to an uploaded file's name
_MARKER_SEARCH_BYTES = 4000
# For each command: a marker file, a string near its start, and the sibling paths that the command also writes.
_OUTPUT_MARKERS = (
    ("manifest.json", b'"run_id"', (SHARD_PATTERN, "manifest.json", "index.parquet", "charset.txt", "lift")),
    ("lift.json", b'"format_version"', ("lift.json", "arms", "reader")),
    ("curves.csv", b"step,", ("curves.csv", "curves.png", "samples.png", "config.json")),
)

type _SuffixIndex = dict[tuple[str, ...], list[StoragePath]]


def get_relative_components(file: StoragePath, root: StoragePath) -> tuple[str, ...]:
    """Return the path components of `file` below `root`."""
    return tuple(str(file).removeprefix(str(root)).replace("\\", "/").strip("/").split("/"))


def fold_name(name: str) -> str:
    """Normalize the case and Unicode form of a file name, which vary between file systems."""
    return unicodedata.normalize("NFC", name).casefold()


def decode_image_url(name: str) -> str:
    """Return the path in a URL or in Label Studio's /data/local-files/?d=PATH. Other names are unchanged."""
    if "://" not in name and not name.startswith("/data/"):
        return name
    return unquote(name.partition("?d=")[2] or name.partition("?")[0])


def _has_marker(file: StoragePath | None, marker: bytes) -> bool:
    return file is not None and marker in FileRange(file, size=_MARKER_SEARCH_BYTES).read()


def _get_output_patterns(files_by_name: dict[str, StoragePath], *, is_root: bool) -> list[str]:
    if not is_root and "charset.txt" in files_by_name and _has_marker(files_by_name.get("README.md"), b"inkmill"):
        return ["*"]  # an export's directory contains nothing else
    return [
        pattern
        for name, marker, patterns in _OUTPUT_MARKERS
        if _has_marker(files_by_name.get(name), marker)
        for pattern in patterns
    ]


def exclude_generated_files(root: StoragePath, files: Sequence[StoragePath]) -> list[StoragePath]:
    """Return the `files` that no inkmill command wrote. If `root` itself is an export, its files are included."""
    paths = [get_relative_components(file, root) for file in files]
    listings: dict[tuple[str, ...], dict[str, StoragePath]] = defaultdict(dict)
    for path, file in zip(paths, files, strict=True):
        listings[path[:-1]][path[-1]] = file
    patterns = {directory: _get_output_patterns(names, is_root=not directory) for directory, names in listings.items()}
    return [
        file
        for path, file in zip(paths, files, strict=True)
        if not any(
            fnmatch(name, pattern) for depth, name in enumerate(path) for pattern in patterns.get(path[:depth], ())
        )
    ]


def _index_names(directory: StoragePath) -> dict[str, list[str]]:
    """Index the names in `directory` by their folded form, and images also by their folded stem."""
    index = defaultdict(list)
    for name in sorted(list_names(directory)):
        index[fold_name(name)].append(name)
        if is_image_name(name):
            index[fold_name(name.rpartition(".")[0])].append(name)
    return index


def _index_suffixes(root: StoragePath) -> _SuffixIndex:
    """Index the images under `root` by every suffix of their path components, with and without the extension."""
    index = defaultdict(list)
    for file in exclude_generated_files(root, list_files(root)):
        if is_image_name(file.name):
            *directories, name = map(fold_name, (root.name, *get_relative_components(file, root)))
            for start in range(len(directories) + 1):
                index[(*directories[start:], name)].append(file)
                index[(*directories[start:], name.rpartition(".")[0])].append(file)
    return index


def _match_suffix(index: _SuffixIndex, name: str, default_split: str) -> tuple[StoragePath | None, int]:
    """Return the image with the longest path suffix of `name`, or None if it is not unique, and the suffix length."""
    *directories, file_name = re.split(r"[/\\]+", fold_name(decode_image_url(name)))
    split_name = get_path_split(directories[-2:]) or default_split
    for spelling in (file_name, _UPLOAD_PREFIX.sub("", file_name)):
        for start in range(len(directories) + 1):
            if files := index.get((*directories[start:], spelling)):
                if split_name and start == len(directories):  # splits often reuse the same file names
                    files = [file for file in files if get_path_split(file.parts[-3:-1]) in ("", split_name)]
                return (files[0] if len(files) == 1 else None), len(directories) - start + 1
    return None, 0


class ImageFinder:
    """Resolves the image names in label files, and caches directory listings.

    All relative names of a file resolve against one base directory, so that equal names in different directories are
    not confused. Paths from another machine and URLs are matched by their longest suffix.
    """

    def __init__(self) -> None:
        self._index_names, self._index_suffixes = cache(_index_names), cache(_index_suffixes)

    def _resolve_name(self, directory: StoragePath, name: str) -> StoragePath | None:
        path = PurePosixPath(name.replace("\\", "/"))
        if path.is_absolute():
            return Path(path) if isinstance(directory, Path) and Path(path).is_file() else None
        for component in path.parts:
            matches = [component] if component == ".." else self._index_names(directory).get(fold_name(component), [])
            if len(matches) != 1 and component not in matches:
                return None
            directory = directory / (component if component in matches else matches[0])
        return directory if path.parts else None

    def _list_subdirectories(self, directory: StoragePath, split_name: str = "") -> list[StoragePath]:
        """Skip those of a split other than `split_name`, because splits often reuse the same file names."""
        names = {name for matches in self._index_names(directory).values() for name in matches if "." not in name}
        return [
            directory / name for name in sorted(names) if not split_name or parse_split_name(name) in ("", split_name)
        ]

    def _list_image_directories(self, directory: StoragePath) -> list[StoragePath]:
        return [child for child in self._list_subdirectories(directory) if child.name.lower() in _IMAGE_DIRECTORY_NAMES]

    def _iterate_base_candidates(self, label_file: StoragePath) -> Iterator[list[StoragePath]]:
        """Yield groups of possible base directories, in order of preference."""
        parent, split_name = label_file.absolute().parent, parse_split_name(label_file.stem)
        yield [parent]
        children = self._list_subdirectories(parent, split_name)
        yield [child for child in children if child.name == label_file.stem]
        yield children
        yield [grandchild for child in children for grandchild in self._list_subdirectories(child, split_name)]
        yield [parent.parent]
        yield self._list_image_directories(parent.parent)

    def _find_base_directory(self, label_file: StoragePath, names: Sequence[str]) -> StoragePath:
        names = names[:_MAX_PROBED_NAMES]
        for candidates in self._iterate_base_candidates(label_file):
            matches = [base for base in candidates if any(self._resolve_name(base, name) for name in names)]
            if len(matches) > 1:
                raise UserError(
                    f"{label_file}: its images could be those in {matches[0]} or in {matches[1]}; "
                    "move the file into the correct directory, or prefix the image names with that directory"
                )
            if matches:
                return matches[0]
        return label_file.absolute().parent

    def _find_by_suffix(self, label_file: StoragePath, names: set[str]) -> dict[str, StoragePath]:
        parent, split_name = label_file.absolute().parent, parse_split_name(label_file.stem)
        for root in (parent, *self._list_image_directories(parent.parent)):
            matches = {name: _match_suffix(self._index_suffixes(root), name, split_name) for name in names}
            if any(length for _, length in matches.values()):
                # If several names match one image, only a unique longest match is accepted.
                match_counts = Counter(matches.values())
                max_lengths = dict(sorted(match_counts, key=lambda match: match[1]))
                return {
                    name: file
                    for name, (file, length) in matches.items()
                    if file and length == max_lengths[file] and match_counts[file, length] == 1
                }
        return {}

    def find_images(self, label_file: StoragePath, names: Sequence[str]) -> list[StoragePath | None]:
        """Return the file for each of `names`, or None where it is missing or ambiguous."""
        base_directory = self._find_base_directory(label_file, names)
        files = [self._resolve_name(base_directory, name) for name in names]
        resolved_files = set(filter(None, files))
        # If other relative names resolve, an unresolved one is a missing file, not a path from another machine.
        foreign_names = {
            name
            for name, file in zip(names, files, strict=True)
            if not file and (not resolved_files or _ABSOLUTE_NAME.match(name))
        }
        matches = self._find_by_suffix(label_file, foreign_names) if foreign_names else {}
        matches = {name: file for name, file in matches.items() if file not in resolved_files}
        return [file or matches.get(name) for name, file in zip(names, files, strict=True)]
