"""One writer class for each export format. `WRITERS` maps the values of `--format` to them."""

import glob
import json
import math
import shlex
import shutil
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import batched, chain, islice
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import IO, ClassVar, override

import cv2
import lmdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from handwriting.datasets.manifest import Manifest
from handwriting.recipe_file import ConfigDict
from handwriting.utils.cli import count_usable_cores
from handwriting.utils.errors import UserError
from handwriting.utils.locking import lock_directory
from handwriting.utils.storage import compute_json_digest, list_names, translate_storage_errors
from handwriting.utils.templating import render_template
from pipeline.exporters import trainer_configs
from pipeline.exporters.examples import Example, ExportStats, decode_jpeg, encode_jpeg
from pipeline.exporters.loading import LabelLimits

README_FILE = "README.md"

_CONFIG_FILE = "config.yml"
_STAGING_DIRECTORY = ".inkmill-draft"
_BATCH_SIZE = 500  # examples per LMDB transaction, Parquet row group or thread pool call
_LMDB_RECORD_OVERHEAD_BYTES = 30_000


@dataclass(frozen=True, slots=True, kw_only=True)
class ExportSpec:
    """The options of an export, and the manifest of the exported run."""

    output_directory: Path
    manifest: Manifest
    trainer_config: ConfigDict  # empty without --config
    trainer_config_path: Path | None
    single_word: bool
    has_validation_split: bool


def check_directory_is_empty(directory: Path) -> None:
    """Raise UserError if `directory` contains anything but the temporary files of an interrupted export."""
    if names := sorted(list_names(directory) - {".lock", _STAGING_DIRECTORY}):
        raise UserError(f"--out {directory} already contains {names[0]}. Choose a new or empty directory.")


def _open_text_file(path: Path) -> IO[str]:
    return path.open("w", encoding="utf-8", newline="\n")


def _write_lines(path: Path, lines: Iterable[str]) -> None:
    path.write_bytes("".join(f"{line}\n" for line in lines).encode())


def _write_yaml(path: Path, config: ConfigDict, header: str = "") -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_bytes((header + yaml.safe_dump(config, allow_unicode=True, sort_keys=False, width=10_000)).encode())


def _expand_repeats(examples: Iterable[Example]) -> Iterator[Example]:
    return chain.from_iterable(map(Example.expand_repeats, examples))


def _get_image_path(example: Example) -> str:
    return f"images/{example.key}.jpg"


def _save_images(examples: Iterable[Example], directory: Path) -> Iterator[Example]:
    """Yield each example after saving its image."""
    (directory / "images").mkdir()
    for example in examples:
        (directory / _get_image_path(example)).write_bytes(example.jpeg)
        yield example


def _save_images_and_labels(examples: Iterable[Example], directory: Path) -> Iterator[Example]:
    """Yield each example after saving its image and adding it to the label file."""
    with _open_text_file(directory / trainer_configs.LABEL_FILE) as label_file:
        for example in _save_images(examples, directory):
            label_file.write(f"{_get_image_path(example)}\t{example.text}\n" * example.repeat_count)
            yield example


def _write_lmdb(examples: Iterable[Example], directory: Path, *, for_vietocr: bool = False) -> None:
    """Write an LMDB dataset. VietOCR's indices start at 0 instead of 1, and it needs each image's path and size."""
    repeated_examples = (example for example in examples for _ in range(example.repeat_count))
    example_count, map_size = 0, 1 << 20
    with lmdb.open(str(directory), map_size=map_size, lock=False, sync=False, mode=0o777) as database:
        for batch in batched(repeated_examples, _BATCH_SIZE, strict=False):
            # Grow in steps, because some file systems allocate the entire map_size at once.
            map_size += sum(2 * len(example.jpeg) + _LMDB_RECORD_OVERHEAD_BYTES for example in batch)
            database.set_mapsize(map_size)
            with database.begin(write=True) as transaction:
                for index, example in enumerate(batch, example_count if for_vietocr else example_count + 1):
                    fields = {b"image": example.jpeg, b"label": example.text.encode()}
                    if for_vietocr:
                        size = np.array([example.height, example.width], np.int32)
                        fields |= {b"path": _get_image_path(example).encode(), b"dim": size.tobytes()}
                    for field_name, value in fields.items():
                        transaction.put(b"%s-%09d" % (field_name, index), value)
                example_count += len(batch)
                transaction.put(b"num-samples", b"%d" % example_count)
        database.sync(force=True)


class ExportWriter(ABC):
    """Writes one export. A subclass implements the split layout and the trainer files of its format."""

    format_name: ClassVar[str]

    def __init__(self, spec: ExportSpec) -> None:
        self._spec, self._stats = spec, ExportStats()
        self._staging_directory = spec.output_directory / _STAGING_DIRECTORY
        self.training_limits, self.validation_limits = self.get_label_limits(
            spec.trainer_config, single_word=spec.single_word
        )

    @staticmethod
    def get_label_limits(trainer_config: ConfigDict, *, single_word: bool) -> tuple[LabelLimits, LabelLimits]:
        """Return the limits for the training split and for the validation split."""
        return LabelLimits(single_word=single_word), LabelLimits(single_word=single_word)

    def write_export(self, splits: Mapping[str, Iterable[Example]]) -> ExportStats:
        """Write the examples of each split ("train", "val"), the character set, the trainer files and the README."""
        with self._open_staging_directory():
            for split_name, directory in self._get_split_directories(self._staging_directory).items():
                directory.mkdir(exist_ok=True)
                self._write_split(self._stats.track_examples(split_name, splits[split_name]), split_name, directory)
            _write_lines(self._staging_directory / "charset.txt", self._get_alphabet())
            template_values = self._write_trainer_files()
            readme = render_template(
                "pipeline.exporters",
                f"{README_FILE}.jinja",
                format_name=self.format_name,
                spec=self._spec,
                stats=self._stats,
                limits=self.training_limits,
                quote_path=lambda name: shlex.quote(str(self._spec.output_directory / name)),
                repr=repr,
                **template_values,
            )
            (self._staging_directory / README_FILE).write_bytes(readme.encode())
        return self._stats

    @contextmanager
    def _open_staging_directory(self) -> Iterator[None]:
        """Create the staging directory, and move its contents up on success, so that no partial export is visible."""
        output_directory = self._spec.output_directory
        with (
            lock_directory(output_directory),
            translate_storage_errors(output_directory, "cannot be written", "fix that and run the command again"),
        ):
            check_directory_is_empty(output_directory)
            shutil.rmtree(self._staging_directory, ignore_errors=True)
            self._staging_directory.mkdir()
            try:
                yield
                for path in sorted(self._staging_directory.iterdir(), key=lambda path: path.name == README_FILE):
                    path.rename(output_directory / path.name)
            except lmdb.Error as error:
                raise OSError(str(error)) from None
            finally:
                shutil.rmtree(self._staging_directory, ignore_errors=True)

    def _get_split_directories(self, root: Path) -> dict[str, Path]:
        # Splits are siblings, because some trainers load everything below the directory that they are given.
        return {"train": root / "train", "val": root / "val"} if self._spec.has_validation_split else {"train": root}

    def _get_alphabet(self) -> str:
        run_characters = set(self._spec.manifest.characters) - ({" "} if self.training_limits.single_word else set())
        return "".join(sorted(run_characters | self._stats.label_characters))

    @abstractmethod
    def _write_split(self, examples: Iterable[Example], split_name: str, directory: Path) -> None:
        """Write the images and labels of one split to `directory`."""

    def _write_trainer_files(self) -> dict[str, object]:
        """Write the files that depend on all splits, and return additional values for the README template."""
        return {}


class VietOcrWriter(ExportWriter):
    """Writes images, a label file and a prebuilt LMDB cache for each split, and a VietOCR config."""

    format_name = "vietocr"
    _BUCKET_STEP_PIXELS = 10
    _PADDING_BATCH_SIZE = 100

    def _get_database_path(self, split_name: str) -> Path:
        prefix = "train" if split_name == "train" else "valid"
        return self._staging_directory / f"{prefix}_{trainer_configs.VIETOCR_DATASET_NAME}"

    @override
    def _write_split(self, examples: Iterable[Example], split_name: str, directory: Path) -> None:
        _write_lmdb(_save_images_and_labels(examples, directory), self._get_database_path(split_name), for_vietocr=True)

    @override
    def _write_trainer_files(self) -> dict[str, object]:
        base_config, output_directory = self._spec.trainer_config, self._spec.output_directory
        parsed_config = trainer_configs.VietOcrConfig.model_validate(base_config)
        self._merge_small_buckets(self._get_database_path("train"), parsed_config)
        split_directories = self._get_split_directories(output_directory)
        config = trainer_configs.build_vietocr_config(base_config, self._stats, split_directories, output_directory)
        _write_yaml(self._staging_directory / _CONFIG_FILE, config)
        return {"new_characters": parsed_config.find_missing_characters(self._stats)}

    @staticmethod
    def _plan_bucket_merges(bucket_sizes: Counter[int], batch_size: int) -> dict[int, int]:
        """Group adjacent buckets until each group fills a batch, and map each bucket width to its group's largest."""
        groups: list[list[int]] = [[]]
        for width in sorted(bucket_sizes):
            if sum(bucket_sizes[member] for member in groups[-1]) >= batch_size:
                groups.append([])
            groups[-1].append(width)
        if len(groups) > 1 and sum(bucket_sizes[member] for member in groups[-1]) < batch_size:
            groups[-2:] = [groups[-2] + groups[-1]]
        return {width: group[-1] for group in groups for width in group}

    def _merge_small_buckets(self, database_path: Path, config: trainer_configs.VietOcrConfig) -> None:
        """Pad images on the right with their background color, until every width bucket fills a batch.

        VietOCR batches examples by width and drops incomplete batches, so it never trains on a smaller bucket.
        """
        input_height, max_width = config.dataset.image_height, config.compute_max_width(self._stats)

        def read_buckets(database: lmdb.Environment) -> Iterator[tuple[int, int, int]]:
            """Yield the index, the image height and the bucket width of each example."""
            for index in range(self._stats.example_counts["train"]):
                with database.begin() as transaction:
                    height, width = np.frombuffer(transaction.get(b"dim-%09d" % index, b""), np.int32).tolist()
                step_count = math.ceil(int(input_height * width / height) / self._BUCKET_STEP_PIXELS)
                bucket = max(step_count * self._BUCKET_STEP_PIXELS, config.dataset.image_min_width)
                yield index, height, min(bucket, max_width)

        with lmdb.open(str(database_path), map_size=0, lock=False, sync=False) as database:
            bucket_sizes = Counter(bucket for *_, bucket in read_buckets(database))
            target_buckets = self._plan_bucket_merges(bucket_sizes, config.trainer.batch_size)
            padded_sizes = [
                (index, height, target_buckets[bucket] * height // input_height)
                for index, height, bucket in read_buckets(database)
                if target_buckets[bucket] != bucket
            ]
            for batch in batched(padded_sizes, self._PADDING_BATCH_SIZE, strict=False):
                max_added_bytes = sum(3 * height * width + _LMDB_RECORD_OVERHEAD_BYTES for _, height, width in batch)
                database.set_mapsize(database.info()["map_size"] + max_added_bytes)
                with database.begin(write=True) as transaction:
                    for index, height, width in batch:
                        image = decode_jpeg(transaction.get(b"image-%09d" % index, b""))
                        padded = np.full((height, width, 3), np.median(image, axis=(0, 1)), np.uint8)
                        padded[:, : image.shape[1]] = image[:, :width]
                        transaction.put(b"image-%09d" % index, encode_jpeg(padded))
                        transaction.put(b"dim-%09d" % index, np.array([height, width], np.int32).tobytes())
            database.sync(force=True)


class PaddleOcrWriter(ExportWriter):
    """Writes images and a label file for each split, a dictionary and a PaddleOCR config."""

    format_name = "paddleocr"
    _DICTIONARY_FILE = "dict.txt"

    def __init__(self, spec: ExportSpec) -> None:
        super().__init__(spec)
        path = spec.trainer_config_path
        self._base_dictionary = trainer_configs.read_paddle_dictionary(spec.trainer_config, path) if path else []

    @override
    @staticmethod
    def get_label_limits(trainer_config: ConfigDict, *, single_word: bool) -> tuple[LabelLimits, LabelLimits]:
        frame_limit = trainer_configs.get_paddle_frame_limit(trainer_config)
        limits = LabelLimits(single_word=single_word, max_ctc_frames=frame_limit)
        has_fixed_size = trainer_configs.has_fixed_input_size(trainer_config)
        return limits, limits if has_fixed_size else LabelLimits(single_word=single_word)

    @override
    def _write_split(self, examples: Iterable[Example], split_name: str, directory: Path) -> None:
        deque(_save_images_and_labels(examples, directory), maxlen=0)  # exhausts the iterator

    @override
    def _write_trainer_files(self) -> dict[str, object]:
        keeps_dictionary = self._stats.label_characters <= {" ", *self._base_dictionary}
        dictionary = self._base_dictionary if keeps_dictionary else self._get_alphabet().replace(" ", "")
        _write_lines(self._staging_directory / self._DICTIONARY_FILE, dictionary)
        split_directories = self._get_split_directories(self._spec.output_directory)
        dictionary_path = self._spec.output_directory / self._DICTIONARY_FILE
        config = trainer_configs.build_paddle_config(
            self._spec.trainer_config, self._stats, split_directories, dictionary_path
        )
        _write_yaml(self._staging_directory / _CONFIG_FILE, config)
        return {"keeps_dictionary": keeps_dictionary}


class LmdbWriter(ExportWriter):
    """Writes an LMDB dataset for each split, and a PARSeq config."""

    format_name = "lmdb"

    @override
    def _write_split(self, examples: Iterable[Example], split_name: str, directory: Path) -> None:
        _write_lmdb(examples, directory)

    @override
    def _write_trainer_files(self) -> dict[str, object]:
        path = str(self._spec.output_directory)
        # PARSeq passes its data directory to glob unescaped, so a path with glob characters needs a symlink.
        symlink_name = f"inkmill-{compute_json_digest(path)[:8]}" if glob.escape(path) != path else None
        config = trainer_configs.build_parseq_config(self._stats, self._get_alphabet(), symlink_name or path)
        _write_yaml(self._staging_directory / "experiment/inkmill.yaml", config, header="# @package _global_\n")
        return {"symlink_name": symlink_name, "fits_pretrained": trainer_configs.fits_pretrained_parseq(self._stats)}


class PyLaiaWriter(ExportWriter):
    """Writes images of equal height and text tables for each split, and a symbol table."""

    format_name = "pylaia"
    _FRAME_WIDTH_PIXELS = 8
    _SPACE_TOKEN = "<space>"

    @override
    def _write_split(self, examples: Iterable[Example], split_name: str, directory: Path) -> None:
        height = self._spec.manifest.recipe["height"]
        resized = (example.scale_to_height(height).stretch_for_ctc(self._FRAME_WIDTH_PIXELS) for example in examples)
        with (
            _open_text_file(directory / f"{split_name}.txt") as token_file,
            _open_text_file(directory / f"{split_name}_ids.txt") as id_file,
            _open_text_file(directory / f"{split_name}_eval.txt") as label_file,
        ):
            for example in _save_images(resized, directory):
                tokens = " ".join(self._SPACE_TOKEN if character == " " else character for character in example.text)
                token_file.write(f"{example.key} {tokens}\n" * example.repeat_count)
                id_file.write(f"{example.key}\n")
                label_file.write(f"{example.key} {example.text}\n")

    @override
    def _write_trainer_files(self) -> dict[str, object]:
        symbols = ["<ctc>", self._SPACE_TOKEN, *self._get_alphabet().replace(" ", "")]
        _write_lines(
            self._staging_directory / "syms.txt", (f"{symbol} {index}" for index, symbol in enumerate(symbols))
        )
        return {}


class GtTxtWriter(ExportWriter):
    """Writes a grayscale KEY.png and a KEY.gt.txt for each example, for kraken and tesstrain."""

    format_name = "gt-txt"
    _FRAMES_PER_HEIGHT = 15  # kraken scales lines to 120 pixels and has 8 pixels per frame; tesstrain has more frames

    @override
    def _write_split(self, examples: Iterable[Example], split_name: str, directory: Path) -> None:
        def save_example(example: Example) -> None:
            image = example.stretch_for_ctc(example.height / self._FRAMES_PER_HEIGHT).load_image()
            png = cv2.imencode(".png", cv2.cvtColor(image, cv2.COLOR_BGR2GRAY))[1].tobytes()
            for copy in example.expand_repeats():
                (directory / f"{copy.key}.png").write_bytes(png)
                _write_lines(directory / f"{copy.key}.gt.txt", [copy.text])

        with closing(ThreadPool(count_usable_cores())) as pool:
            for batch in batched(examples, _BATCH_SIZE, strict=False):
                pool.map(save_example, batch)


class ParquetWriter(ExportWriter):
    """Writes Parquet files with the columns `image` and `text`, for Hugging Face `datasets`."""

    format_name = "parquet"
    _ROW_GROUPS_PER_FILE = 50
    _FEATURES = {"image": {"_type": "Image"}, "text": {"_type": "Value", "dtype": "string"}}
    _SCHEMA = pa.schema(
        [("image", pa.struct([("bytes", pa.binary()), ("path", pa.string())])), ("text", pa.string())],
        {"huggingface": json.dumps({"info": {"features": _FEATURES}})},
    )

    @override
    def _write_split(self, examples: Iterable[Example], split_name: str, directory: Path) -> None:
        rows = (
            {"image": {"bytes": example.jpeg, "path": f"{example.key}.jpg"}, "text": example.text}
            for example in _expand_repeats(examples)
        )
        row_groups = batched(rows, _BATCH_SIZE, strict=False)
        for file_index, first_group in enumerate(row_groups):
            with pq.ParquetWriter(directory / f"{split_name}-{file_index:05d}.parquet", self._SCHEMA) as writer:
                for row_group in chain([first_group], islice(row_groups, self._ROW_GROUPS_PER_FILE - 1)):
                    writer.write_table(pa.Table.from_pylist(list(row_group), self._SCHEMA))


class DoctrWriter(ExportWriter):
    """Writes word images and labels.json for each split."""

    format_name = "doctr"
    # docTR's CRNN has 32 frames, and its SAR accepts labels of up to 30 characters.
    _LIMITS = LabelLimits(single_word=True, max_ctc_frames=30)

    @override
    @staticmethod
    def get_label_limits(trainer_config: ConfigDict, *, single_word: bool) -> tuple[LabelLimits, LabelLimits]:
        return DoctrWriter._LIMITS, DoctrWriter._LIMITS

    @override
    def _write_split(self, examples: Iterable[Example], split_name: str, directory: Path) -> None:
        labels = {f"{example.key}.jpg": example.text for example in _save_images(_expand_repeats(examples), directory)}
        (directory / "labels.json").write_text(json.dumps(labels, indent=0), encoding="ascii")  # valid in any locale


_WRITER_CLASSES = (VietOcrWriter, PaddleOcrWriter, LmdbWriter, PyLaiaWriter, GtTxtWriter, ParquetWriter, DoctrWriter)
WRITERS: dict[str, type[ExportWriter]] = {writer_class.format_name: writer_class for writer_class in _WRITER_CLASSES}
