"""WebDataset shards: tar files in which each sample is KEY.jpg, KEY.txt and KEY.json."""

import io
import json
import tarfile
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import IO, NamedTuple

from handwriting.types import Sample, WordBox
from handwriting.utils.errors import UserError
from handwriting.utils.storage import StoragePath, open_binary, translate_storage_errors

SHARD_PATTERN = "train-*.tar"


class TarMember(NamedTuple):
    """The content of a file in a shard, and its byte offset there."""

    content: bytes
    offset: int


def format_shard_name(shard_index: int) -> str:
    """Return the file name of a shard."""
    return f"train-{shard_index:06d}.tar"


def get_sample_metadata(sample: Sample) -> dict[str, str | int]:
    """Return the fields that both KEY.json and index.parquet store."""
    return {"generator": sample.generator, "style": sample.style, "width": sample.width, "height": sample.height}


def write_samples(stream: IO[bytes], samples: Iterable[Sample]) -> None:
    """Write a shard whose bytes depend only on `samples`."""
    # webdataset's TarWriter is not used, because it imports torch and stores timestamps.
    with tarfile.open(fileobj=stream, mode="w", format=tarfile.USTAR_FORMAT) as archive:
        for sample in samples:
            metadata = {
                **get_sample_metadata(sample),
                "words": [{"text": text, "box": box} for text, box in sample.words],
            }
            metadata_json = json.dumps(metadata, ensure_ascii=False, separators=(",", ":"))
            contents = {"jpg": sample.jpeg, "txt": sample.text.encode(), "json": metadata_json.encode()}
            for suffix, content in contents.items():
                member = tarfile.TarInfo(f"{sample.key}.{suffix}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))


def _get_sample_key(member: tarfile.TarInfo) -> str:
    directory, slash, name = member.name.rpartition("/")
    return directory + slash + name.partition(".")[0]


def read_members(path: StoragePath, content: bytes | None = None) -> Iterator[tuple[str, dict[str, TarMember]]]:
    """Yield each key of any WebDataset shard with its files by suffix. Pass `content` if the shard is in memory."""
    with translate_storage_errors(path), open_binary(path) if content is None else io.BytesIO(content) as stream:
        try:
            archive = tarfile.TarFile(fileobj=stream)
            for key, members in groupby(filter(tarfile.TarInfo.isfile, archive), _get_sample_key):
                files = {
                    member.name[len(key) + 1 :].lower(): TarMember(file.read(), member.offset_data)
                    for member in members
                    if (file := archive.extractfile(member))
                }
                yield key, files
        except EOFError, tarfile.TarError:
            raise UserError(f"{path}: not a complete, uncompressed tar file; generate or copy it again") from None


def read_samples(path: StoragePath, content: bytes | None = None) -> Iterator[Sample]:
    """Yield the samples of a shard that `write_samples` wrote."""
    for key, files in read_members(path, content):
        metadata = json.loads(files["json"].content)
        words = tuple(WordBox(word["text"], tuple(word["box"])) for word in metadata.pop("words", ()))
        yield Sample(
            index=int(key), text=files["txt"].content.decode(), jpeg=files["jpg"].content, words=words, **metadata
        )
