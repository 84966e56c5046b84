"""Random access to the filtered lines of text files of any size, through a cached SQLite index."""

import hashlib
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from importlib.metadata import version
from itertools import batched, groupby
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel
from tqdm import tqdm

from handwriting.text.filtering import LineFilter, TextFilterStats
from handwriting.unicode import clean_text
from handwriting.utils.cache import open_cache_entry

_INSERT_BATCH_SIZE = 10_000
_INDEX_FORMAT_VERSION = 3  # increment when the filter rules or _IndexMetadata change
_MAX_PARAGRAPH_LINES = 1000  # bounds the memory for a file without blank lines


class Document(NamedTuple):
    """One input of a corpus."""

    name: str
    version: object  # a cache key that changes with `lines`
    lines: Iterable[str]  # consumed only on a cache miss


class _IndexMetadata(BaseModel):
    digest: str
    stats: TextFilterStats
    supported_characters: str

    def matches_filter(self, line_filter: LineFilter) -> bool:
        """Return whether `line_filter` accepts the same lines. That depends on the fonts and checkpoints in use."""
        unsupported = [*self.stats.unwritable_characters, *self.stats.lookalikes]
        is_supported = line_filter.supports_character
        return all(map(is_supported, self.supported_characters)) and not any(map(is_supported, unsupported))


class Corpus:
    """The lines of `documents` that `line_filter` accepts, with their `digest` and the filter's `stats`."""

    def __init__(self, documents: Sequence[Document], line_filter: LineFilter) -> None:
        versions = [version("inkmill"), _INDEX_FORMAT_VERSION, *(document.version for document in documents)]
        with open_cache_entry([versions, line_filter.max_length, line_filter.max_unsupported_fraction]) as directory:
            index_path, metadata = directory / "lines.sqlite", None
            with suppress(sqlite3.Error):
                self._database, metadata = _open_index(index_path)
            if not (metadata and metadata.matches_filter(line_filter)):
                _build_index(index_path, documents, line_filter)
                self._database, metadata = _open_index(index_path)
        self.digest, self.stats = metadata.digest, metadata.stats

    def __len__(self) -> int:
        return self.stats.kept

    def read_line(self, index: int) -> str:
        """Return the line at the zero-based `index`."""
        return str(self._database.execute("SELECT text FROM lines WHERE rowid = ?", [index + 1]).fetchone()[0])


def _build_index(path: Path, documents: Sequence[Document], line_filter: LineFilter) -> None:
    temporary_path, digest = path.with_suffix(".partial"), hashlib.sha256()
    temporary_path.unlink(missing_ok=True)
    try:
        with closing(sqlite3.connect(temporary_path)) as database, database:
            database.executescript("PRAGMA journal_mode = OFF; CREATE TABLE lines (text); CREATE TABLE metadata (json)")
            for name, _, lines in documents:
                progress = tqdm(lines, f"Indexing {name}", unit="line", unit_scale=True, delay=3)
                for batch in batched(line_filter.filter_lines(progress, name), _INSERT_BATCH_SIZE, strict=False):
                    digest.update("\n".join([*batch, ""]).encode())
                    database.executemany("INSERT INTO lines VALUES (?)", zip(batch))
            characters = "".join(line_filter.supported_characters)
            metadata = _IndexMetadata(
                digest=digest.hexdigest(), stats=line_filter.stats, supported_characters=characters
            )
            database.execute("INSERT INTO metadata VALUES (?)", [metadata.model_dump_json()])
        temporary_path.replace(path)
    except sqlite3.OperationalError as error:
        raise OSError(error) from None
    finally:
        temporary_path.unlink(missing_ok=True)


def _open_index(path: Path) -> tuple[sqlite3.Connection, _IndexMetadata]:
    database = sqlite3.connect(f"{path.as_uri()}?immutable=1&mode=ro", uri=True, check_same_thread=False)
    [metadata_json] = database.execute("SELECT json FROM metadata").fetchone()
    return database, _IndexMetadata.model_validate_json(metadata_json)


def split_sentences(lines: Iterable[str]) -> Iterator[str]:
    """Yield the sentences of prose in which blank lines separate paragraphs."""
    from nltk.tokenize import PunktSentenceTokenizer  # slow to import, and most runs have no prose source

    tokenizer = PunktSentenceTokenizer()  # untrained, so it needs no download
    for is_blank, paragraph in groupby(lines, lambda line: not line.strip()):
        if not is_blank:
            for batch in batched(paragraph, _MAX_PARAGRAPH_LINES, strict=False):
                yield from tokenizer.tokenize(clean_text(" ".join(batch)))


def read_nltk_corpus(name: str, file_names: Sequence[str]) -> str:
    """Return the concatenated files of the NLTK corpus `name`, or "" if any of them is not installed."""
    import nltk.data

    try:
        files = [nltk.data.find(f"corpora/{name}/{file_name}") for file_name in file_names]
    except LookupError:
        return ""
    texts = []
    for file in files:
        with file.open(encoding="utf-8") as stream:
            texts.append(stream.read())
    return "\n\n".join(texts)
