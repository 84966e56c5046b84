"""Shared test data and ways to run the pipeline. Importing this module loads neither torch nor Beam."""

import os
import signal
import subprocess
import sys
import time
import unicodedata
from pathlib import Path
from unittest.mock import patch

from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from PIL import Image

from handwriting.datasets.shards import read_samples
from handwriting.pen.config import CAREFUL_PEN, PenConfig
from handwriting.pen.generator import Pen
from handwriting.utils.errors import UserError
from pipeline.recipe import load_recipe
from pipeline.run import run_pipeline

ROOT = Path(__file__).parents[1]
PLUS_GLYPH = [(50, 300, 550, 380), (260, 0, 340, 700)]  # for write_font
_ACCENTED_LOWERCASE = {
    unicodedata.normalize("NFC", vowel + tone)
    for vowel in "aăâeêioôơuưy"
    for tone in ("", *"\u0300\u0301\u0303\u0309\u0323")
} - set("aeiouy") | {"đ"}
ACCENTED_LETTERS = _ACCENTED_LOWERCASE | {letter.upper() for letter in _ACCENTED_LOWERCASE}
SENTENCES = ["Số 25 Trần Phú", "hôm nay trời đẹp", "Nguyễn Thị Hương", "xã Vĩnh Hảo", "ngày 3 tháng 9"]
LEGIBLE_PEN = CAREFUL_PEN.model_copy(
    update={
        "font_share": 0.1,
        "joined_share": 0.6,
        "slant": (-0.1, 0.38),
        "letter_width": (0.9, 1.35),
        "stroke_width": (0.11, 0.17),
        "unsteadiness": (0.3, 0.8),
    }
)

_TIMEOUT_SECONDS = 120


def build_recipe(*overrides):
    """Return the Vietnamese recipe with KEY=VALUE overrides."""
    return load_recipe("vietnamese", overrides)


def build_command(module, *arguments):
    return [sys.executable, "-m", module, *map(str, arguments)]


def run_module(module, *arguments, cwd=ROOT, **environment):
    """Run `python -m module` and return the completed process with its output."""
    command_line = build_command(module, *arguments)
    return subprocess.run(
        command_line, cwd=cwd, env=os.environ | environment, capture_output=True, text=True, check=False
    )


def generate_run(output_directory, *arguments):
    """Run `pipeline.run` in a subprocess, and assert that it succeeds."""
    result = run_module("pipeline.run", "--recipe", "vietnamese", "--out", output_directory, *arguments)
    assert result.returncode == 0, result.stderr
    return result


class InProcessRunner:
    """Replaces `BeamSubprocess`, which takes seconds to start, by calling the DoFns directly."""

    def run_job(self, job, shard_specs):
        from pipeline.transforms import WorkerError, build_stages

        stages = build_stages(job, shard_specs)
        try:
            for stage in stages:
                stage.setup()
            for spec in shard_specs:
                elements = [spec]
                for stage in stages:
                    elements = [output for element in elements for output in stage.process(element)]
        except WorkerError as error:
            raise UserError(WorkerError.decode(error)) from error

    def close(self):
        pass


def generate_in_process(output_directory, *arguments, generator="pen"):
    """Run the pipeline without subprocesses. With `generator=None`, it uses the recipe's mix."""
    options = ["--recipe", "vietnamese", "--out", output_directory, *(["--generator", generator] if generator else [])]
    with patch("pipeline.run.BeamSubprocess", InProcessRunner):
        run_pipeline(list(map(str, [*options, *arguments])))
    return output_directory


def restore_sigint_handler():
    """Undo the ignoring of SIGINT that a shell's background jobs inherit."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def wait_until(condition, process):
    """Poll `condition`, and fail if `process` exits first or the timeout passes."""
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while not condition():
        assert process.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.02)


def start_run(output_directory, *arguments, **popen_options):
    """Start `pipeline.run`, and return its process once the first shard exists."""
    launcher = subprocess.Popen(
        build_command("pipeline.run", "--recipe", "vietnamese", "--out", output_directory, *arguments),
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **popen_options,
    )
    wait_until(lambda: any(output_directory.glob("train-*.tar")), launcher)
    return launcher


def read_run_samples(directory):
    return [sample for shard in sorted(directory.glob("train-*.tar")) for sample in read_samples(shard)]


def read_shard_bytes(directory):
    return {path.name: path.read_bytes() for path in sorted(directory.glob("train-*.tar"))}


def write_labeled_dataset(directory, count=20, first_seed=0, writers=5, texts=SENTENCES):
    """Write pen lines and labels.tsv, as a substitute for a user's scans."""
    directory.mkdir(parents=True, exist_ok=True)
    pen, rows = Pen(PenConfig()), ["file\ttext\twriter"]
    for index in range(count):
        text = texts[index % len(texts)]
        Image.fromarray(255 - pen.render_line(text, first_seed + index).ink_mask).save(directory / f"{index}.png")
        rows.append(f"{index}.png\t{text}\t{f'w{index % writers}' if writers else ''}")
    (directory / "labels.tsv").write_text("\n".join(rows) + "\n", encoding="utf-8")
    return directory


def write_font(path, glyphs):
    """Write a TrueType font. `glyphs` maps each character to its (left, bottom, right, top) rectangles."""

    def build_outline(rectangles):
        pen = TTGlyphPen(None)
        for left, bottom, right, top in rectangles:
            pen.moveTo((left, bottom))
            for corner in ((left, top), (right, top), (right, bottom)):
                pen.lineTo(corner)
            pen.closePath()
        return pen.glyph()

    names = {character: f"uni{ord(character):04X}" for character in glyphs}
    outlines = {".notdef": build_outline([(50, 0, 450, 700)])} | {
        names[character]: build_outline(rectangles) for character, rectangles in glyphs.items()
    }
    builder = FontBuilder(1000, isTTF=True)
    builder.setupGlyphOrder(list(outlines))
    builder.setupCharacterMap({ord(character): name for character, name in names.items()})
    builder.setupGlyf(outlines)
    builder.setupHorizontalMetrics(dict.fromkeys(outlines, (600, 50)))
    builder.setupHorizontalHeader(ascent=800, descent=-200)
    builder.setupNameTable({"familyName": "Test", "styleName": "Regular"})
    builder.setupOS2()
    builder.setupPost()
    builder.save(path)
    return path
