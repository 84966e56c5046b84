import io
import re
from contextlib import redirect_stdout

import pytest

from handwriting.utils.errors import UserError
from pipeline.preview import preview
from tests.utils import generate_in_process, read_shard_bytes, write_font


@pytest.fixture(scope="module")
def preview_run(tmp_path_factory):
    """The output directory, the options and the stdout of a preview with a font that has one glyph."""
    directory = tmp_path_factory.mktemp("preview")
    font_path = write_font(directory / "sparse.ttf", {"l": [(50, 0, 120, 700)]})
    options = ["--generator", "pen", "--count", "300", "--fonts", str(font_path)]
    with redirect_stdout(io.StringIO()) as stdout:
        preview(["--recipe", "vietnamese", "--out", str(directory / "out"), *options])
    return directory / "out", options, stdout.getvalue()


def test_preview_lists_characters_that_font_lacks(preview_run):
    assert "sparse.ttf: 0 1 2" in preview_run[2]


def test_preview_writes_page_with_samples(preview_run):
    assert (preview_run[0] / "preview.html").read_text(encoding="utf-8").count("<img") == 12


def test_preview_estimates_size_of_run(preview_run):
    directory, options, stdout = preview_run
    byte_count = sum(map(len, read_shard_bytes(generate_in_process(directory, *options)).values()))
    assert float(re.search(r"([\d.]+) MB", stdout)[1]) == pytest.approx(byte_count / 1e6, rel=0.15)


def test_preview_rejects_users_file_with_its_name(tmp_path):
    (tmp_path / "preview.html").write_text("user's file")
    with pytest.raises(UserError, match="not an inkmill preview"):
        preview(["--recipe", "vietnamese", "--generator", "pen", "--out", str(tmp_path)])
    assert (tmp_path / "preview.html").read_text() == "user's file"
