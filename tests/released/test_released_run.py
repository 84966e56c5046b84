"""Opens a run and a recipe that inkmill 0.2.0 (commit b7f1e7f) wrote. Do not regenerate them with a later version.

    python -m pipeline.run --recipe vietnamese --generator pen --count 2 --text corpus.txt
        --set shards.count=1 --out run
    python -m pipeline.init --recipe vietnamese

The archive holds corpus.txt and run/, without report.html.
"""

import json
import logging
import re
import shutil
import tarfile
from pathlib import Path

import pytest

from pipeline.export import export
from pipeline.recipe import load_recipe
from pipeline.verify import verify
from tests.utils import generate_in_process, read_shard_bytes

RECIPE_PATH = Path(__file__).with_name("recipe-0.2.0.yaml")
LABELS = ["bà", "hai"]


@pytest.fixture
def run_directory(tmp_path):
    with tarfile.open(Path(__file__).with_name("run-0.2.0.tar.xz")) as archive:
        archive.extractall(tmp_path)
    return tmp_path / "run"


def resume_run(directory, monkeypatch):
    monkeypatch.setattr("pipeline.job.version", lambda _: "0.2.0")  # the product version is part of the run id
    generate_in_process(directory, "--count", 2, "--text", directory.parent / "corpus.txt", "--set", "shards.count=1")


def read_raw_manifest(directory):
    return json.loads((directory / "manifest.json").read_bytes())


def test_verify_accepts_released_run(run_directory, capsys):
    verify([str(run_directory)])
    assert "with 2 lines" in capsys.readouterr().out


@pytest.mark.parametrize("has_state_directory", [True, False])
def test_run_resumes_released_run_as_complete(run_directory, monkeypatch, caplog, has_state_directory):
    caplog.set_level(logging.INFO, "pipeline")
    if not has_state_directory:
        shutil.rmtree(run_directory / ".inkmill")
    shards, expected = read_shard_bytes(run_directory), read_raw_manifest(run_directory)
    resume_run(run_directory, monkeypatch)
    actual = read_raw_manifest(run_directory)
    assert "Resuming: 1 of 1" in caplog.text
    assert read_shard_bytes(run_directory) == shards
    for key in ("run_id", "complete", "shards", "generators", "attempted", "characters"):
        assert actual[key] == expected[key]


@pytest.mark.parametrize("has_state_directory", [True, False])
def test_run_removes_paths_and_unused_text_from_released_run(run_directory, monkeypatch, has_state_directory):
    if not has_state_directory:
        shutil.rmtree(run_directory / ".inkmill")
    manifest = read_raw_manifest(run_directory)
    manifest["replaced_examples"] = manifest["text"]["unwritable_examples"] = ["CONFIDENTIAL"]
    (run_directory / "manifest.json").write_text(json.dumps(manifest))
    resume_run(run_directory, monkeypatch)
    assert not re.search(r"corpus\.txt|CONFIDENTIAL", json.dumps(read_raw_manifest(run_directory)))
    assert not (run_directory / ".inkmill/beam.log").exists()


def test_export_reads_released_run(run_directory, tmp_path):
    export([str(run_directory), "--format", "gt-txt", "--out", str(tmp_path / "export")])
    assert sorted(path.read_text(encoding="utf-8").strip() for path in tmp_path.glob("export/**/*.gt.txt")) == LABELS


def test_mixed_lines_reads_released_run(run_directory):
    from models.loader import MixedLines

    assert sorted(text for _, text in MixedLines(str(run_directory), total=2)) == LABELS


def test_load_recipe_reads_released_starter_recipe():
    assert load_recipe(RECIPE_PATH) == load_recipe("vietnamese", ["count=10000"])


def test_load_recipe_accepts_every_key_of_released_starter_recipe(tmp_path):
    uncommented = re.sub(r"(?m)^#", "", RECIPE_PATH.read_text(encoding="utf-8"))
    (tmp_path / "recipe.yaml").write_text(uncommented, encoding="utf-8")
    recipe = load_recipe(tmp_path / "recipe.yaml")
    assert recipe.generator_fractions == pytest.approx({"emuru": 0.05, "constant": 0.05, "pen": 0.9})
    assert recipe.shards.max_lines == 5000
