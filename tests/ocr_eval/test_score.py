"""Scoring the predictions of other OCR engines."""

import json

import pytest

from handwriting.utils.errors import UserError
from models.read import read
from ocr_eval.score import score
from tests.utils import SENTENCES

# The `real_directory` fixture has these labels. One of every five predictions loses its last character.
LABELS = {f"{index}.png": SENTENCES[index % len(SENTENCES)] for index in range(20)}
PREDICTIONS = {name: text[:-1] if text == SENTENCES[0] else text for name, text in LABELS.items()}
EXPECTED_CER = 100 / sum(map(len, SENTENCES))


def write_table(path, predictions, template="{}\t{}", header=""):
    rows = [header, *(template.format(*row) for row in predictions.items())]
    path.write_text("\n".join(rows), encoding="utf-8")
    return path


@pytest.fixture
def run_score(real_directory, capsys):
    """Return a function that runs the command, and returns its table's rows and its output."""

    def run(*arguments):
        score([*map(str, arguments), "--real", str(real_directory)])
        stdout = capsys.readouterr().out
        header, _, *rows = ([cell.strip() for cell in row.split("|")] for row in stdout.splitlines() if row[:1] == "|")
        return [dict(zip(header, row, strict=True)) for row in rows], stdout

    return run


@pytest.mark.parametrize(
    ("template", "header"),
    [
        ("{}\t{}", ""),
        ("C:\\scans\\{}\t{}\t0.93", ""),
        ("{};{}", "\ufeffFile;Text"),
        ("{},wrong,{}", "image,label,prediction"),
    ],
)
def test_score_reads_table_variants(run_score, tmp_path, template, header):
    [row], _ = run_score(write_table(tmp_path / "engine.csv", PREDICTIONS, template, header))
    assert row["CER"].startswith(f"{EXPECTED_CER:.1f} (")
    assert row["Exact lines"].startswith("80.0 (")


def test_score_gives_equal_rates_for_json_and_text_files(run_score, tmp_path):
    (tmp_path / "engine.json").write_text(json.dumps(PREDICTIONS))
    for name, text in PREDICTIONS.items():
        (tmp_path / name).with_suffix(".txt").write_text(f"{text}\n", encoding="utf-8")
    (first, second), _ = run_score(tmp_path / "engine.json", tmp_path)
    assert first["CER"] == second["CER"]
    assert second["CER vs. first"] == "+0.0 (+0.0 to +0.0)"


def test_score_reports_paired_difference_and_confusions(run_score, tmp_path):
    paths = write_table(tmp_path / "a.tsv", PREDICTIONS), write_table(tmp_path / "b.tsv", LABELS)
    (_, perfect), stdout = run_score(*paths)
    assert perfect["CER vs. first"].startswith(f"-{EXPECTED_CER:.1f} (")
    assert "ú → (none) (4)" in stdout


def test_score_counts_empty_prediction_as_deleted_line(run_score, tmp_path):
    [row], _ = run_score(write_table(tmp_path / "a.tsv", dict.fromkeys(LABELS, "")))
    assert row["CER"].startswith("100.0")


def test_score_rejects_missing_predictions_unless_subset_is_requested(run_score, tmp_path):
    path = write_table(tmp_path / "a.tsv", dict(list(LABELS.items())[:15]))
    with pytest.raises(UserError, match=r"no prediction for 5 of 20 lines, such as 15\.png"):
        run_score(path)
    assert "on 15 lines" in run_score(path, "--subset")[1]


def test_score_rejects_conflicting_predictions(run_score, tmp_path):
    with pytest.raises(UserError, match=r"two different predictions for 0\.png"):
        run_score(write_table(tmp_path / "a.tsv", LABELS | {"other/0.png": "x"}))


def test_score_reads_output_of_read_command_with_confidence(run_score, real_directory, tmp_path, capsys):
    read([str(real_directory), "--confidence"])
    (path := tmp_path / "bundled.tsv").write_text(stdout := capsys.readouterr().out, encoding="utf-8")
    rows = [row.split("\t") for row in stdout.splitlines()]
    confidences = {True: [], False: []}
    for _, text, confidence in rows:
        confidences[text in SENTENCES].append(float(confidence))
    assert sum(confidences[True]) / len(confidences[True]) > max(0.8, min(confidences[False], default=0))
    assert float(run_score(path)[0][0]["CER"].split()[0]) < 25
