"""The public API and the console script."""

import io
import subprocess
import sys
from itertools import islice

import numpy as np
import pytest
from PIL import Image

import inkmill
from inkmill.cli import main
from ocr_eval.metrics import compute_cer
from tests.utils import ROOT, SENTENCES, generate_in_process, read_run_samples


@pytest.mark.integration
def test_import_loads_no_large_library_until_it_is_needed():
    code = (
        "import sys, inkmill; assert 'numpy' not in sys.modules; inkmill.Scribe('pen').write('xin chào');"
        "next(inkmill.generate_samples('english', generator='pen'));"
        "assert not {'torch', 'apache_beam'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


def test_package_exports_exactly_its_public_names():
    assert [getattr(inkmill, name).__name__ for name in dir(inkmill)] == sorted(inkmill.__all__)
    assert not hasattr(inkmill, "Pen")


@pytest.mark.integration
def test_generate_samples_equals_samples_of_generate_shards(tmp_path):
    options = {"generator": "pen", "count": 12, "seed": 4, "overrides": ["height=48"]}
    samples = read_run_samples(inkmill.generate_shards("vietnamese", tmp_path / "run", workers=1, **options))
    actual = [
        (image.tobytes(), image.height, text) for image, text in inkmill.generate_samples("vietnamese", **options)
    ]
    assert len(actual) == 12
    assert actual == [(Image.open(io.BytesIO(sample.jpeg)).tobytes(), 48, sample.text) for sample in samples]


def test_generate_samples_streams_from_large_count_without_writing_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "-text.txt").write_text("\n".join(SENTENCES), encoding="utf-8")
    samples = inkmill.generate_samples("vietnamese", generator="pen", count=10**8, text="-text.txt")
    assert {text for _, text in islice(samples, len(SENTENCES))} == set(SENTENCES)
    assert [path.name for path in tmp_path.iterdir()] == ["-text.txt"]


@pytest.mark.parametrize(
    ("options", "message"), [({"count": 0}, "positive integer"), ({"overrides": ["hight=64"]}, "hight")]
)
def test_generate_samples_rejects_invalid_option_before_iteration(options, message):
    with pytest.raises(inkmill.UserError, match=message):
        inkmill.generate_samples("vietnamese", **options)


def test_line_recognizer_gives_one_accurate_text_for_path_image_and_array(tmp_path):
    image = inkmill.Scribe("pen").write("ngày 3 tháng 9", seed=2)
    image.save(tmp_path / "line.png")
    [prediction] = set(inkmill.LineRecognizer().predict_many([tmp_path / "line.png", image, np.asarray(image)]))
    assert compute_cer(["ngày 3 tháng 9"], [prediction]) < 15


def test_scribe_pen_takes_ink_color_from_style():
    scribe = inkmill.Scribe("pen")
    blue_style = np.array(scribe.write("một ngày", seed=0))
    blue_style[..., 2] = np.maximum(blue_style[..., 2], 200)
    red, _, blue = np.asarray(scribe.write("xin chào", blue_style, seed=1)).min(axis=(0, 1))
    assert blue > red + 100


def test_mixed_lines_reads_every_line_of_several_runs(tmp_path):
    runs = [generate_in_process(tmp_path / str(seed), "--count", 8, "--seed", seed) for seed in (1, 2)]
    expected = sorted(sample.text for run in runs for sample in read_run_samples(run))
    assert sorted(text for _, text in inkmill.MixedLines(runs, total=16)) == expected


def test_cli_help_describes_each_command(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["inkmill", "--help"])
    with pytest.raises(SystemExit):
        main()
    rows = [line.split() for line in capsys.readouterr().out.partition("commands:\n")[2].splitlines()]
    assert len(rows) == 11
    assert all(len(row) > 3 for row in rows)


def test_cli_error_names_command_as_typed(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["/bin/inkmill", "verify"])
    assert main() == 1
    assert "see inkmill verify --help" in capsys.readouterr().err
