"""The output directory can be shared: real lines, unused text and local paths stay out of it."""

import base64
import html
import json
import re
from collections import Counter

import pyarrow.parquet as pq
import pytest

from handwriting.datasets.manifest import read_verified_manifest
from handwriting.utils.errors import UserError
from pipeline.output import create_private_directory
from tests.pipeline.utils import DigitRejectingGenerator, write_corpus
from tests.utils import PLUS_GLYPH, ROOT, generate_in_process, read_run_samples, write_font, write_labeled_dataset

REAL_LABELS = ["Lê Văn Khoa", "Đỗ Thị Quế"]
DROPPED_LINE = "CONFIDENTIAL 你"
REPLACED_LINE = "PIN 4711"


def read_all_text(directory):
    """Return the content of every file as text, with Parquet, HTML and the manifest's JSON decoded."""
    paths = [path for path in directory.rglob("*") if path.is_file()]
    tables = [str(pq.read_table(path).to_pylist()) for path in paths if path.suffix == ".parquet"]
    texts = [html.unescape(path.read_bytes().decode(errors="ignore")) for path in paths]
    manifest = json.dumps(json.loads((directory / "manifest.json").read_bytes()), ensure_ascii=False)
    return "\n".join([*texts, *tables, manifest])


def read_page_images(path):
    return {base64.b64decode(data) for data in re.findall(r'base64,([^"]+)', path.read_text(encoding="utf-8"))}


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    """A run that uses every type of user input. The inputs lie in its parent directory."""
    root = tmp_path_factory.mktemp("privacy")
    options = ["--count", 2, "--no-evaluation", "--text", write_corpus(root, *["ba", "hai"] * 20, DROPPED_LINE)]
    for name, line_count, seed in (("real", 5, 0), ("styles", 2, 30), ("real-test", 2, 60)):
        options += [f"--{name}", write_labeled_dataset(root / name, line_count, seed, writers=0, texts=REAL_LABELS)]
    options += ["--fonts", write_font(root / "plus.ttf", {"+": PLUS_GLYPH})]
    options += ["--set", "generators.pen.share=0.5", "generators.emuru.share=0.5", "generators.constant.share=0"]
    options += [f"generators.emuru.checkpoint={ROOT / 'models/weights/emuru'}", "adapt.appearance=false"]
    return generate_in_process(root / "out", *options, generator=None)


def test_output_contains_no_real_labels_dropped_lines_or_paths(run_directory):
    text = read_all_text(run_directory)
    secrets = [*REAL_LABELS, "CONFIDENTIAL", str(run_directory.parent), str(ROOT), "corpus.txt"]
    assert [secret for secret in secrets if secret in text] == []
    assert read_verified_manifest(run_directory).text.unwritable_characters == Counter("你")


def test_output_contains_only_documented_files(run_directory):
    names = {path.name for path in run_directory.iterdir() if path.suffix != ".tar"}
    assert names == {".inkmill", ".lock", "charset.txt", "index.parquet", "manifest.json", "report.html"}


def test_shared_report_shows_only_generated_images(run_directory):
    expected = {sample.jpeg for sample in read_run_samples(run_directory)}
    assert read_page_images(run_directory / "report.html") == expected


def test_private_report_shows_references_and_dropped_lines(run_directory):
    report_path = run_directory.with_name("out-private") / "report.html"
    assert DROPPED_LINE in report_path.read_text(encoding="utf-8")
    assert read_page_images(report_path) > read_page_images(run_directory / "report.html")


def test_run_lists_replaced_lines_only_in_private_report(tmp_path, monkeypatch, log):
    monkeypatch.setattr("pipeline.transforms.build_generator", lambda *_: DigitRejectingGenerator())
    corpus = write_corpus(tmp_path, "ba", REPLACED_LINE)
    directory = generate_in_process(tmp_path / "out", "--count", 2, "--text", corpus, generator="emuru")
    assert read_verified_manifest(directory).lines_replaced == 1
    assert REPLACED_LINE not in read_all_text(directory)
    assert REPLACED_LINE in (tmp_path / "out-private/report.html").read_text(encoding="utf-8")
    assert log.messages[-3].endswith(str(tmp_path / "out-private"))


def test_run_creates_no_private_directory_without_private_content(tmp_path, real_directory):
    generate_in_process(tmp_path / "out", "--count", 1, "--real", real_directory, "--no-evaluation")
    assert not (tmp_path / "out-private").exists()


def test_create_private_directory_avoids_other_runs(tmp_path):
    first = create_private_directory(tmp_path / "out", "a" * 16)
    assert create_private_directory(tmp_path / "out", "b" * 16).name == "out-private-bbbbbbbb"
    assert create_private_directory(tmp_path / "out", "a" * 16) == first


def test_create_private_directory_avoids_users_files(tmp_path):
    (tmp_path / "out-private").mkdir()
    (tmp_path / "out-private/report.html").write_text("user's file")
    assert create_private_directory(tmp_path / "out", "a" * 16).name == "out-private-aaaaaaaa"


def test_run_removes_only_its_own_temporary_files(tmp_path):
    for name in (".x.partial", "preview.html", f".{'0' * 32}.partial"):
        (tmp_path / name).write_text("user's file")
    generate_in_process(tmp_path, "--count", 1)
    assert [path.name for path in tmp_path.glob(".*.partial")] == [".x.partial"]
    assert {(tmp_path / name).read_text() for name in (".x.partial", "preview.html")} == {"user's file"}


def test_run_rejects_users_file_named_like_lock(tmp_path):
    (tmp_path / ".lock").write_text("user's file")
    with pytest.raises(UserError, match="lock file"):
        generate_in_process(tmp_path, "--count", 1)
    assert (tmp_path / ".lock").read_text() == "user's file"
