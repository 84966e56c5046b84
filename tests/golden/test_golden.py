"""Pins sampled texts, pen shards and the held-out split, so that a refactoring cannot change them unnoticed.

After an intended change, run this file as a module to record new values: `python -m tests.golden.test_golden`.
"""

import hashlib
import io
import json
import platform
import tempfile
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from handwriting.datasets.loading import load_labeled_lines
from handwriting.datasets.splits import split_lines
from handwriting.recipe_file import read_recipe_file
from handwriting.text.sampler import TextSampler
from handwriting.utils.config import parse_config
from pipeline.recipe import Recipe
from tests.utils import SENTENCES, generate_in_process, read_run_samples, read_shard_bytes

GOLDEN_PATH = Path(__file__).with_name("values.json")
RECIPE_NAMES = ("vietnamese", "english", "french", "german", "chinese")
TEXT_LIBRARIES = ("faker", "numpy", "vietnamadminunits", "wordfreq")
IMAGE_LIBRARIES = ("fonttools", "numpy", "opencv-python-headless", "pillow", "scikit-image", "scipy")


def get_versions(libraries):
    return {name: version(name) for name in libraries}


def get_image_environment():
    """Return what determines the exact bytes of a shard: library versions and the CPU's vector instructions."""
    simd = np.show_config("dicts")["SIMD Extensions"].get("found")
    return get_versions(IMAGE_LIBRARIES) | {"machine": platform.machine(), "simd": simd}


def sample_texts(recipe_name):
    config = parse_config(Recipe, read_recipe_file(recipe_name, []).raw_config, recipe_name)
    sampler = TextSampler(config.text, 7, lambda _: True)
    return [sampler.sample_line(index) for index in range(12)]


def generate_pen_run(directory):
    (directory / "corpus.txt").write_text("\n".join(SENTENCES), encoding="utf-8")
    arguments = ["--count", 40, "--seed", 3, "--text", directory / "corpus.txt", "--set", "shards.count=2"]
    return generate_in_process(directory / "run", *arguments)


def summarize_samples(run_directory):
    """Return each sample's text, width, and mean intensity in four horizontal bands."""
    rows = []
    for sample in read_run_samples(run_directory):
        bands = Image.open(io.BytesIO(sample.jpeg)).convert("L").resize((1, 4), Image.Resampling.BOX)
        rows.append([sample.text, sample.width, *bands.tobytes()])
    return rows


def compute_shard_digests(run_directory):
    return {name: hashlib.sha256(content).hexdigest() for name, content in read_shard_bytes(run_directory).items()}


def list_test_names(directory, writer_count):
    rows = ["file\ttext\twriter"]
    for index in range(60):
        pixels = np.frombuffer(hashlib.shake_128(bytes([index])).digest(8 * 32), np.uint8).reshape(8, 32)
        Image.fromarray(np.kron(pixels | 128, np.ones((4, 4), np.uint8))).save(directory / f"{index}.png")
        rows.append(f"{index}.png\tline {index}\t{f'w{index % writer_count}' if writer_count else ''}")
    (directory / "labels.tsv").write_text("\n".join(rows), encoding="utf-8")
    return sorted(line.name for line in split_lines(load_labeled_lines(directory)).test)


@pytest.fixture(scope="module")
def golden():
    return json.loads(GOLDEN_PATH.read_bytes())


@pytest.fixture(scope="module")
def pen_run(tmp_path_factory):
    return generate_pen_run(tmp_path_factory.mktemp("golden"))


@pytest.mark.parametrize("recipe_name", RECIPE_NAMES)
def test_text_sampler_matches_golden_texts(golden, recipe_name):
    if golden["text_environment"] != get_versions(TEXT_LIBRARIES):
        pytest.skip("the golden texts were recorded with other versions of the word and name lists")
    assert sample_texts(recipe_name) == golden["texts"][recipe_name]


def test_pen_samples_match_golden_within_tolerance(golden, pen_run):
    actual, expected = summarize_samples(pen_run), golden["pen_samples"]
    assert [row[0] for row in actual] == [row[0] for row in expected]
    np.testing.assert_allclose([row[1:] for row in actual], [row[1:] for row in expected], atol=3)


def test_pen_shards_match_golden_digests(golden, pen_run):
    if golden["image_environment"] != get_image_environment():
        pytest.skip("the golden digests were recorded on another CPU type or with other library versions")
    assert compute_shard_digests(pen_run) == golden["pen_digests"]


@pytest.mark.parametrize("writer_count", [0, 12])
def test_split_lines_matches_golden_test_names(golden, tmp_path, writer_count):
    assert list_test_names(tmp_path, writer_count) == golden["test_names"][str(writer_count)]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        run_directory = generate_pen_run(Path(first))
        values = {
            "text_environment": get_versions(TEXT_LIBRARIES),
            "image_environment": get_image_environment(),
            "texts": {name: sample_texts(name) for name in RECIPE_NAMES},
            "pen_samples": summarize_samples(run_directory),
            "pen_digests": compute_shard_digests(run_directory),
            "test_names": {count: list_test_names(Path(second), count) for count in (0, 12)},
        }
    lines = [f"{json.dumps(key)}: {json.dumps(value, ensure_ascii=False)}" for key, value in values.items()]
    GOLDEN_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
