"""Run TRDG (TextRecognitionDataGenerator), the baseline of the gain and speed benchmarks."""

import io
import subprocess
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image

from handwriting.datasets.shards import format_shard_name, write_samples
from handwriting.datasets.synthetic import SyntheticSet
from handwriting.pen.fonts import FONT_SUFFIXES, load_font
from handwriting.types import Sample
from handwriting.utils.cli import Parser
from handwriting.utils.storage import compute_file_digest, create_writable_directory, open_atomic_file

# Options that suit handwriting: skew, distortion, blur and a noisy background.
_TRDG_OPTIONS = "-t 2 -f 64 -ws -k 2 -rk -d 3 -do 0 -bl 1 -rbl -b 0 -na 2"


def add_trdg_options(parser: Parser) -> None:
    """Add --trdg and --fonts, which are the arguments of `Trdg`."""
    parser.add_argument("--trdg", type=Path, metavar="PROGRAM", help="from pip install trdg==1.8.0 pillow==9.5.0")
    parser.add_argument("--fonts", type=Path, metavar="DIR", help="handwriting fonts for TRDG")


@dataclass(frozen=True, slots=True)
class Trdg:
    """A TRDG installation in a separate virtual environment."""

    executable: Path
    font_directory: Path

    def generate_images(self, texts: Sequence[str], language: str, directory: Path) -> float:
        """Render `texts` into `directory`/out with every font that supports them. Return TRDG's run time in seconds."""
        letters = {letter for text in texts for letter in text if letter.isalnum()}
        (directory / "fonts").mkdir()
        for font_path in sorted(self.font_directory.rglob("*")):
            if font_path.suffix.lower() in FONT_SUFFIXES and all(map(load_font(font_path).can_typeset, letters)):
                (directory / "fonts" / font_path.name).symlink_to(font_path.absolute())
        (directory / "text.txt").write_text("\n".join(texts), encoding="utf-8")
        path_options = ["-i", directory / "text.txt", "-fd", directory / "fonts", "--output_dir", directory / "out"]
        command = [self.executable, "-l", language, "-c", len(texts), *path_options, *_TRDG_OPTIONS.split()]
        start_time = time.perf_counter()
        subprocess.run(list(map(str, command)), check=True)
        return time.perf_counter() - start_time

    def _generate_samples(self, texts: Sequence[str], language: str, directory: Path) -> Iterator[Sample]:
        self.generate_images(texts, language, directory)
        for index, row in enumerate((directory / "out/labels.txt").read_text(encoding="utf-8").splitlines()):
            file_name, text = row.split(" ", 1)
            if (path := directory / "out" / file_name).exists():  # TRDG skips images with low contrast
                jpeg = path.read_bytes()
                yield Sample(index, text, jpeg, "trdg", "", *Image.open(io.BytesIO(jpeg)).size)

    def regenerate_dataset(self, source_set: SyntheticSet, language: str, output_directory: Path) -> SyntheticSet:
        """Render the labels of `source_set` into one shard in `output_directory`, unless that shard exists."""
        shard_path = output_directory / format_shard_name(0)
        if not shard_path.exists():
            create_writable_directory(output_directory)
            texts = [line.text for line in source_set]
            with TemporaryDirectory() as directory, open_atomic_file(shard_path) as stream:
                write_samples(stream, self._generate_samples(texts, language, Path(directory)))
        return SyntheticSet("TRDG", compute_file_digest(shard_path), (shard_path,))
