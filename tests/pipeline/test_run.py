"""The output of complete runs."""

import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from handwriting.datasets.manifest import read_manifest
from pipeline.run import run_pipeline
from tests.pipeline.utils import write_corpus
from tests.utils import ROOT, generate_in_process, read_run_samples, read_shard_bytes

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def samples(default_run):
    return read_run_samples(default_run[0])


@pytest.fixture(scope="module")
def report(default_run):
    return (default_run[0] / "report.html").read_text(encoding="utf-8")


def test_shards_are_readable_by_webdataset(default_run):
    import webdataset

    shard_paths = [str(path) for path in sorted(default_run[0].glob("train-*.tar"))]
    records = list(webdataset.WebDataset(shard_paths, shardshuffle=False).decode("pil"))
    # Keys are global and unique, although the directory name has a dot and two workers wrote the shards.
    assert [record["__key__"] for record in records] == [f"{index:09d}" for index in range(100)]
    assert Counter(record["json"]["generator"] for record in records) == {"pen": 90, "emuru": 5, "constant": 5}
    assert all(record["jpg"].size == (record["json"]["width"], 64) for record in records)


def test_index_lists_every_sample(default_run, samples):
    assert pq.read_table(default_run[0] / "index.parquet")["text"].to_pylist() == [sample.text for sample in samples]


def test_manifest_and_charset_cover_all_characters(default_run, samples):
    manifest, counts = read_manifest(default_run[0]), Counter("".join(sample.text for sample in samples))
    assert +Counter(manifest.characters) == counts
    assert manifest.characters["Ỵ"] == 0  # unused characters of the alphabet are listed too
    assert set(counts) <= set((default_run[0] / "charset.txt").read_text(encoding="utf-8").split("\n"))


def test_manifest_counts_lines_and_words(default_run, samples):
    manifest = read_manifest(default_run[0])
    assert sorted(shard.count for shard in manifest.shards) == [12] * 4 + [13] * 4
    for name in ("emuru", "constant"):
        word_count = sum(len(sample.text.split()) for sample in samples if sample.generator == name)
        assert manifest.attempted[name] - sum(manifest.rejected[name].values()) >= word_count


def test_run_prints_progress_output_directory_and_next_command(default_run):
    directory, result = default_run
    assert "100/100" in result.stderr
    assert f"shards in {directory}" in result.stdout
    assert "ocr_eval.lift" in result.stdout.splitlines()[-1]


def test_report_embeds_style_references(report):
    assert not re.search(r'(src|href)="(?!data:)', report)
    assert report.count('alt="Style reference"') == 10


def test_report_lists_unused_characters(report):
    assert re.search("Never written: .*Ỵ", report)


def test_report_shows_time_of_every_stage(report):
    seconds = dict(re.findall(r"<tr><td>(\w+)</td><td>([\d.]+)</td><td>[\d.]+%", report))
    expected = "SampleText SampleStylesEmuru GenerateEmuru SampleStylesConstant GenerateConstant GeneratePen"
    assert list(seconds) == [*expected.split(), "Augment", "WriteShard"]
    assert float(seconds["GenerateEmuru"]) > 0


def test_run_pipeline_returns_same_shards_with_one_worker_as_with_two(default_run, tmp_path):
    directory = run_pipeline(["--recipe", "vietnamese", "--out", str(tmp_path), "--count", "100", "--workers", "1"])
    assert directory == tmp_path
    assert read_shard_bytes(directory) == read_shard_bytes(default_run[0])


def test_run_stores_labels_verbatim_and_escapes_them_in_report(tmp_path):
    labels = ['Số 25/7, "A"', "<script>alert(1)</script>", "=1+1", "dài " * 59 + "lắm."]
    options = ["--text", write_corpus(tmp_path, *labels), "--set", "text.max_length=240", "shards.count=2"]
    directory = generate_in_process(tmp_path / "out", "--count", 4, *options)
    assert sorted(sample.text for sample in read_run_samples(directory)) == sorted(labels)
    assert len(read_shard_bytes(directory)) == 2
    assert "<script>" not in (directory / "report.html").read_text(encoding="utf-8")


def test_pen_run_imports_neither_torch_nor_users_models_package(tmp_path):
    for directory_name, package in (("work", "models"), ("blocked", "torch")):
        (package_directory := tmp_path / directory_name / package).mkdir(parents=True)
        (package_directory / "__init__.py").write_text(f"raise SystemExit('imported {package}')")
    script = Path(sys.executable).with_name("inkmill")
    arguments = [script, "run", "--recipe", "vietnamese", "--generator", "pen", "--workers", "2", "--count", "8"]
    environment = {"PYTHONPATH": os.pathsep.join([str(tmp_path / "blocked"), str(ROOT)])}
    subprocess.run(arguments, cwd=tmp_path / "work", env=environment, check=True)
    assert read_manifest(tmp_path / "work/out/vietnamese").complete
