"""Finds the label sources under a path, selects those of one split, and dispatches each to its format's reader."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import cached_property, partial
from itertools import chain
from typing import Literal

from handwriting.datasets.formats.containers import read_lmdb, read_parquet, read_webdataset
from handwriting.datasets.formats.iam import IAM_FILE_NAMES, find_iam_image_directory, is_iam_file, read_iam
from handwriting.datasets.formats.image_lookup import exclude_generated_files, fold_name, get_relative_components
from handwriting.datasets.formats.json_labels import is_ppocr_file, read_json, read_json_lines, read_ppocr
from handwriting.datasets.formats.page_xml import read_page_xml
from handwriting.datasets.formats.sidecar import match_sidecars, read_sidecars
from handwriting.datasets.formats.tables import read_delimited, read_workbook
from handwriting.datasets.labeled_line import LabeledLine, Row
from handwriting.datasets.shards import SHARD_PATTERN
from handwriting.datasets.split_names import (
    HELD_OUT_SPLITS,
    TargetSplit,
    get_path_split,
    parse_split_name,
    select_split,
)
from handwriting.image.io import IMAGE_SUFFIXES, is_image_name
from handwriting.utils.errors import UserError
from handwriting.utils.storage import FileRange, StoragePath, list_files, list_names, read_text_lines


def _read_txt_labels(path: StoragePath, text_column: str) -> Iterator[Row]:
    if is_iam_file(path):
        return read_iam(path)
    return read_ppocr(path) if is_ppocr_file(path) else read_delimited(path, text_column)


_LABEL_FILE_READERS: dict[str, Callable[[StoragePath, str], Iterator[Row]]] = {
    **dict.fromkeys((".tsv", ".csv", ".tab"), read_delimited),
    ".txt": _read_txt_labels,
    ".xlsx": read_workbook,
    ".json": read_json,
    **dict.fromkeys((".jsonl", ".ndjson"), read_json_lines),
}
_READERS = _LABEL_FILE_READERS | {
    ".tar": lambda path, _: read_webdataset(path),
    ".parquet": read_parquet,
    ".mdb": lambda path, _: read_lmdb(path),
    ".xml": lambda path, _: read_page_xml([path]),
}
_UNSUPPORTED_FORMAT_MESSAGES = {
    **dict.fromkeys((".pkl", ".pickle", ".pt", ".pth"), "not read, as a pickle can run code; save the labels as CSV"),
    **dict.fromkeys((".xls", ".ods"), "unsupported workbook format; save it as .xlsx or as CSV UTF-8"),
    **dict.fromkeys((".zip", ".gz", ".tgz", ".7z", ".rar"), "archives are not supported; extract it"),
}
_AUXILIARY_STEMS = (
    "readme",
    "license",
    "licence",
    "charset",
    "config",
    "dict",
    "syms",
    "lexicon",
    "filestate",
    "imlist",
)
_VIETOCR_CACHE = re.compile(r"(train|valid)_\w+")  # LMDB directories that duplicate VietOCR's annotation files
_PEEK_BYTES = 20_000
_FIELD_SEPARATOR = re.compile(r"[\t,;|]")


@dataclass(frozen=True, slots=True)
class _Source:
    """A file or directory of rows. `kind` tells whether its labels are in label files, in sidecars or absent."""

    path: StoragePath
    split_name: str
    read: Callable[[], Iterator[Row]]
    kind: Literal["file", "sidecars", "unlabeled"] = "file"


def _filter_by_suffix(files: Iterable[StoragePath], *suffixes: str) -> list[StoragePath]:
    return [file for file in files if file.name.lower().endswith(suffixes)]


def _peek_lowercase(file: StoragePath) -> bytes:
    return FileRange(file, size=_PEEK_BYTES).read().lower().replace(b"\0", b"")  # UTF-16 pads ASCII with NUL


def _is_auxiliary(file: StoragePath) -> bool:
    return file.name.lower().partition(".")[0] in _AUXILIARY_STEMS


def _is_page_xml(file: StoragePath) -> bool:
    return bool(re.search(rb"[<:](alto|pcgts|!entity)\b", _peek_lowercase(file)))


def _has_txt_sidecars(files: Sequence[StoragePath]) -> bool:
    return any(image and sidecar for image, sidecar in match_sidecars(files, ".txt"))


def _is_in_split_directory(file: StoragePath, root: StoragePath) -> bool:
    return bool(get_path_split(get_relative_components(file, root)[:-1]))


def _read_file(path: StoragePath, text_column: str) -> Iterator[Row]:
    if is_image_name(path.name):
        sidecar = path.with_suffix(".gt.txt")
        return read_sidecars(path.parent, [path, sidecar] if sidecar.is_file() else [path], ".gt.txt")
    if (suffix := path.suffix.lower()) not in _READERS:
        raise UserError(f"{path}: {_UNSUPPORTED_FORMAT_MESSAGES.get(suffix, 'unsupported format; see docs/data.md')}")
    return _READERS[suffix](path, text_column)


def _raise_ambiguous(first: StoragePath, second: StoragePath) -> Iterator[Row]:
    raise UserError(f"{first.parent}: {first.name} and {second.name} could both be the labels; pass one of the files")


class _SourceFinder:
    """Walks a directory tree. A label file covers the directories below it, except those of another split.

    In the methods, `files` are all files below `directory`, and `children` are those directly in it.
    """

    def __init__(self, root: StoragePath, files: Sequence[StoragePath], text_column: str) -> None:
        self._root, self._files, self._text_column = root, files, text_column

    @cached_property
    def _image_stems(self) -> set[bytes]:
        return {file.stem.lower().encode(errors="replace") for file in self._files if is_image_name(file.name)}

    def _get_split(self, path: StoragePath) -> str:
        return get_path_split(get_relative_components(path, self._root))

    def _mentions_images(self, file: StoragePath) -> bool:
        head = _peek_lowercase(file)
        if any(suffix.encode() in head for suffix in IMAGE_SUFFIXES):
            return True
        id_match = re.match(rb"\W*(?:\w+,)?(?:\S*/)?(\S+)[ \t]+\S", head)  # an id instead of a file name
        return id_match is not None and id_match[1] in self._image_stems

    def _create_sources(self, files: Iterable[StoragePath]) -> list[_Source]:
        return [_Source(file, self._get_split(file), partial(_read_file, file, self._text_column)) for file in files]

    def _select_label_files(self, candidates: Sequence[StoragePath]) -> list[_Source]:
        """Return one source per split. If a split has two equally likely files, reading its source raises."""
        names = {file.name for file in candidates}
        files_by_split = defaultdict(list)
        for file in candidates:
            original_name = re.sub(r"_(eval|text)\.txt$", ".txt", file.name)  # PyLaia's untokenized copy
            if original_name == file.name or original_name not in names:
                files_by_split[parse_split_name(file.stem)].append(file)
        if "train" in files_by_split:  # then a file without a split name has the rows of all splits
            files_by_split.pop("", None)
        sources = []
        for files in files_by_split.values():
            first, *others = (
                [file for file in files if file.stem.lower() == "labels"]
                or [file for file in files if file.stem.lower() == "metadata"]
                or [file for file in files if file.name == "Label.txt" and is_ppocr_file(file)]
                or [file for file in files if file.suffix.lower() != ".txt"]
                or files
            )
            read = (
                partial(_raise_ambiguous, first, others[0]) if others else partial(_read_file, first, self._text_column)
            )
            sources.append(_Source(first, self._get_split(first), read))
        return sources

    def _find_label_files(self, children: Sequence[StoragePath]) -> list[StoragePath]:
        sidecars = {sidecar for image, sidecar in match_sidecars(children, ".txt") if image}
        return [
            file
            for file in _filter_by_suffix(children, *_LABEL_FILE_READERS)
            if not (file in sidecars or _is_auxiliary(file) or file.name.lower().endswith(".gt.txt"))
            and (file.stem.lower() == "labels" or self._mentions_images(file))
        ]

    def _find_covering_sources(
        self, directory: StoragePath, children: Sequence[StoragePath], files: Sequence[StoragePath]
    ) -> list[_Source]:
        """Return the sources that label the whole tree below `directory`, trying the formats in order of priority."""
        shards = _filter_by_suffix(children, ".tar")
        if shards and all(file.stem.lower() != "labels" for file in _filter_by_suffix(children, *_LABEL_FILE_READERS)):
            return self._create_sources(shards)
        label_files = self._find_label_files(children)
        if any(file.stem.lower() in ("labels", "metadata") for file in label_files):
            return self._select_label_files(label_files)
        if databases := [file for file in children if file.name == "data.mdb"]:
            return self._create_sources(databases)
        nested = {
            get_relative_components(file, directory): file
            for file in _filter_by_suffix(files, ".json", *IAM_FILE_NAMES)
        }
        if ("transcriptions", "train.json") in nested:  # CONSTANT's format
            return self._select_label_files([file for path, file in nested.items() if path[:-1] == ("transcriptions",)])
        for path in ((*parent, name) for name in IAM_FILE_NAMES for parent in ((), ("ascii",))):
            if path in nested and is_iam_file(nested[path]) and find_iam_image_directory(nested[path]):
                return self._create_sources([nested[path]])
        for file in _filter_by_suffix(files, ".gt.txt", ".xml"):
            if not _is_in_split_directory(file, directory) and (file.suffix.lower() == ".txt" or _is_page_xml(file)):
                return []
        if not (label_files or _has_txt_sidecars(files)):
            # A table that mentions no image may be unrelated, so label sources in subdirectories take precedence.
            tables = _filter_by_suffix(children, ".csv", ".tsv", ".jsonl", ".xlsx")
            label_files = [file for file in tables if not _is_auxiliary(file)]
            if label_files and any(
                source.kind != "unlabeled" for source in self._find_nested_sources(directory, files)
            ):
                return []
        return self._select_label_files(label_files)

    def _find_local_sources(self, directory: StoragePath, children: Sequence[StoragePath]) -> list[_Source]:
        """Return the sources that label only `children`."""
        split_name = self._get_split(directory)
        suffix = ".txt" if not _filter_by_suffix(children, ".gt.txt") and _has_txt_sidecars(children) else ".gt.txt"
        children = [file for file in children if is_image_name(file.name) or not _is_auxiliary(file)]
        read = partial(read_sidecars, self._root, children, suffix)
        if _filter_by_suffix(children, ".gt.txt"):
            return [_Source(directory, split_name, read, "sidecars")]
        if xml_files := list(filter(_is_page_xml, _filter_by_suffix(children, ".xml"))):
            return [_Source(directory, split_name, partial(read_page_xml, xml_files))]
        if suffix == ".txt":
            return [_Source(directory, split_name, read, "sidecars")]
        unsupported = [
            file
            for file in _filter_by_suffix(children, *_UNSUPPORTED_FORMAT_MESSAGES)
            if "label" in file.stem.lower() or len(self._files) == 1
        ]
        if containers := _filter_by_suffix(children, ".parquet") or unsupported[:1]:
            return self._create_sources(containers)
        has_images = any(is_image_name(file.name) for file in children)
        return [_Source(directory, split_name, read, "unlabeled")] if has_images else []

    def _find_nested_sources(self, directory: StoragePath, files: Sequence[StoragePath]) -> list[_Source]:
        files_by_subdirectory = defaultdict(list)
        for file in files:
            if len(path := get_relative_components(file, directory)) > 1:
                files_by_subdirectory[path[0]].append(file)
        sources_by_subdirectory = {
            name: self.find_sources(directory / name, nested) for name, nested in files_by_subdirectory.items()
        }
        has_page_xml = any(name.lower() == "page" and sources for name, sources in sources_by_subdirectory.items())
        return [
            source
            for name, sources in sources_by_subdirectory.items()
            if not (has_page_xml and name.lower() == "alto")  # Transkribus exports each page in both formats
            for source in sources
        ]

    def find_sources(self, directory: StoragePath, files: Sequence[StoragePath]) -> list[_Source]:
        children = [file for file in files if len(get_relative_components(file, directory)) == 1]
        if not (sources := self._find_covering_sources(directory, children, files)):
            return self._find_local_sources(directory, children) + self._find_nested_sources(directory, files)
        covered_splits = {source.split_name for source in sources}
        if covered_splits & {"", "train", self._get_split(directory)}:
            covered_splits |= {"", "train"}
            files = [file for file in files if _is_in_split_directory(file, directory)]
        return sources + [
            source
            for source in self._find_nested_sources(directory, files)
            if source.split_name not in covered_splits and source.kind != "unlabeled"
        ]


def _find_split_lists(files: Sequence[StoragePath]) -> list[StoragePath]:
    """Return the files, such as test.txt, that may assign images to a split."""
    candidates = [
        file
        for file in _filter_by_suffix(files, ".txt", ".lst", ".csv", ".tsv")
        if parse_split_name(file.stem) and not file.name.endswith(".gt.txt")
    ]
    sidecars = {sidecar for image, sidecar in match_sidecars(files, ".txt") if image} if candidates else set()
    return [file for file in candidates if file not in sidecars]


def _has_only_names(file: StoragePath) -> bool:
    rows = map(str.strip, read_text_lines(file))
    return all(not _FIELD_SEPARATOR.search(row) and (" " not in row or is_image_name(row)) for row in rows)


def _get_match_key(image_name: str) -> tuple[str, ...]:
    """Return the folded parent directory name, if any, and stem."""
    stem = image_name.rpartition(".")[0] if is_image_name(image_name) else image_name
    return tuple(name for name in re.split(r"[/\\]", fold_name(stem)) if name not in ("", ".", ".."))[-2:]


def _parse_image_name(row: str) -> str:
    field = _FIELD_SEPARATOR.split(row)[0].strip(' "\n')
    return field if is_image_name(field) else field.partition(" ")[0]


def _apply_split_lists(rows: Iterable[Row], split_lists: Sequence[StoragePath]) -> Iterator[Row]:
    """Assign each row to the held-out split whose list has its image, by directory and name or by name alone."""
    split_by_key = {
        _get_match_key(_parse_image_name(row)): split_name
        for file in split_lists
        if (split_name := parse_split_name(file.stem)) in HELD_OUT_SPLITS
        for row in read_text_lines(file)
    }
    for row in rows:
        if split_by_key and isinstance(row, LabeledLine) and isinstance(row.encoded, FileRange):
            key = _get_match_key(str(row.encoded.file))
            row.split_name = split_by_key.get(key) or split_by_key.get(key[-1:]) or row.split_name
        yield row


def _find_sources(root: StoragePath, text_column: str) -> tuple[list[_Source], list[StoragePath]]:
    """Return the label sources, and the split lists that are not sources themselves."""
    names = list_names(root)
    if "labels.tsv" in names and not any(map(parse_split_name, names)):  # avoids walking a large tree
        return [_Source(root / "labels.tsv", "", partial(read_delimited, root / "labels.tsv", text_column))], []
    files = list_files(root)
    user_files = exclude_generated_files(root, files)
    split_lists = _find_split_lists(user_files)
    name_lists = set(filter(_has_only_names, split_lists))
    data_files = [file for file in user_files if file not in name_lists]
    sources = _SourceFinder(root, data_files, text_column).find_sources(root, data_files)
    if not sources and len(user_files) < len(files):
        if not (shards := [root / name for name in sorted(names) if fnmatch(name, SHARD_PATTERN)]):
            raise UserError(f"{root}: contains only inkmill's own output; to read that as data, pass its directory")
        return [_Source(shard, "", partial(read_webdataset, shard)) for shard in shards], []
    if any(source.kind == "file" for source in sources):  # then the images belong to those label files
        sources = [source for source in sources if source.kind != "unlabeled"]
    if any(source.path.name != "data.mdb" for source in sources):
        sources = [
            source
            for source in sources
            if not (source.path.name == "data.mdb" and _VIETOCR_CACHE.fullmatch(source.path.parent.name))
        ]
    source_paths = {source.path for source in sources}
    return sources, [file for file in split_lists if file not in source_paths]


def _get_image_range(row: Row) -> FileRange | None:
    return row.encoded if isinstance(row, LabeledLine) and isinstance(row.encoded, FileRange) else None


def _read_directory(root: StoragePath, split: TargetSplit, text_column: str) -> Iterator[Row]:
    sources, split_lists = _find_sources(root, text_column)
    split_names = [source.split_name for source in sources]
    selected = select_split(sources, split_names, split, root) if len(set(split_names)) > 1 else sources
    rows = chain.from_iterable(source.read() for source in selected)
    if not any(split_names):
        return _apply_split_lists(rows, split_lists)
    if split == "test" or all(source.split_name or source.kind != "file" for source in selected):
        return rows
    # A label file without a split name may also list the held-out images.
    held_out_sources = [source for source in sources if source.split_name in HELD_OUT_SPLITS]
    held_out_images = {_get_image_range(row) for source in held_out_sources for row in source.read()} - {None}
    return (row for row in rows if _get_image_range(row) not in held_out_images)


def read_rows(path: StoragePath, split: TargetSplit) -> Iterator[Row]:
    """Yield the unvalidated rows of a file or directory. `path` may end in "#COLUMN" to select the label column."""
    name, separator, text_column = path.name.rpartition("#")
    if name and separator and not path.exists():
        path = path.with_name(name)
    else:
        text_column = ""
    if not path.exists():
        raise UserError(f"{path}: no such file or directory; check the path")
    path = path.absolute()
    return _read_directory(path, split, text_column) if path.is_dir() else _read_file(path, text_column)
