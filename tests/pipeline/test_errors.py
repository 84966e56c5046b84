import json
import shutil
import subprocess
import sys
from unittest.mock import Mock

import pytest

from handwriting.utils.cli import run_command
from handwriting.utils.errors import UserError
from models.checkpoint import get_bundled_checkpoint
from pipeline.run import run, run_pipeline
from tests.pipeline.utils import DigitRejectingGenerator, write_corpus
from tests.utils import ROOT, InProcessRunner, generate_in_process, read_shard_bytes


@pytest.fixture(scope="module")
def inputs(tmp_path_factory, real_directory, original_emuru):
    directory = tmp_path_factory.mktemp("inputs")
    (directory / "empty.txt").write_text("\n")
    (directory / "chinese.txt").write_text("你好世界\n", encoding="utf-8")
    (directory / "typo.yaml").write_text("extends: vietnamese\naugment: {blurr: 0.2}\n")
    (directory / "broken.yaml").write_text("count: [1\n")
    shutil.copytree(real_directory, directory / "real")
    (shutil.copytree(real_directory, directory / "corrupt") / "3.png").write_bytes(
        (real_directory / "3.png").read_bytes()[:300]
    )
    config_path = shutil.copytree(get_bundled_checkpoint("emuru"), directory / "english") / "config.json"
    metadata = json.loads(config_path.read_bytes())
    metadata["config"]["alphabet"] = "".join(filter(str.isascii, metadata["config"]["alphabet"]))
    config_path.write_text(json.dumps(metadata))
    (directory / "authors").symlink_to(original_emuru)
    return directory


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("--text missing.txt", "missing.txt"),
        ("--text empty.txt", "empty.txt: contains no text"),
        ("--text chinese.txt", "你"),
        ("--real missing", "missing: no such"),
        ("--real corrupt", "3.png: unreadable image"),
        ("--styles corrupt", "3.png: unreadable image"),
        ("--real-test corrupt", "3.png: unreadable image"),
        ("--real real --real-test real", "also occurs in the training data"),
        ("--styles real --real-test real", "also occurs in the style references"),
        ("--fonts missing", "missing: no such font directory"),
        ("--out empty.txt/out", "empty.txt/out"),
        ("--out ftp://host/directory", "expected a path, or s3://"),
        ("--text s3://key:secret@bucket/a.txt", "s3://bucket: expected"),
        ("--recipe klingon", "klingon: no such recipe"),
        ("--recipe typo.yaml", "unknown key 'augment.blurr'"),
        ("--recipe broken.yaml", "broken.yaml: not valid YAML"),
        ("--set augment.blur=2", "bad value for 'augment.blur'"),
        ("--set pen.slant=[0.4,0.1]", "bad value for 'pen.slant'"),
        ("--set generators.quill.share=1", "generators.quill"),
        ("--count 0", "--count"),
        ("--cuont 5", "unknown option --cuont"),
        ("--checkpoint english", "requires --generator"),
        ("--generator emuru --checkpoint real", "not a checkpoint"),
        ("--generator constant --checkpoint english", "weights for emuru, not constant"),
        ("--generator emuru --checkpoint english", "ư"),
        ("--generator emuru --checkpoint authors", "use the bundled weights"),
        ("--generator emuru --checkpoint real/nothing", "not a checkpoint"),
    ],
)
def test_run_reports_invalid_input_in_one_line_without_output(
    inputs, tmp_path, monkeypatch, capsys, arguments, expected_message
):
    monkeypatch.chdir(inputs)
    monkeypatch.setattr("pipeline.run.BeamSubprocess", InProcessRunner)
    assert run_command(run, ["--recipe", "vietnamese", "--out", str(tmp_path / "out"), *arguments.split()]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert expected_message in line
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("arguments", "error_type"), [("--help", SystemExit), ("--recipe english --cuont 5", UserError)]
)
def test_run_pipeline_starts_no_subprocess_for_help_or_unknown_option(monkeypatch, arguments, error_type):
    monkeypatch.setattr("pipeline.run.BeamSubprocess", subprocess_class := Mock())
    with pytest.raises(error_type):
        run_pipeline(arguments.split())
    subprocess_class.assert_not_called()


def test_run_stops_with_cause_when_generator_keeps_failing(tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.transforms.build_generator", lambda *_: DigitRejectingGenerator())
    with pytest.raises(UserError, match="emuru cannot meet its share: it generated 0 lines"):
        generate_in_process(tmp_path / "out", "--count", 8, "--text", write_corpus(tmp_path, "1"), generator="emuru")
    assert not read_shard_bytes(tmp_path / "out")


@pytest.mark.integration
def test_run_command_finishes_after_stdout_closes(tmp_path):
    body = f"[input(), print('progress'), open({str(tmp_path / 'done')!r}, 'w')]"
    code = f"from handwriting.utils.cli import run_command; raise SystemExit(run_command(lambda _: {body}))"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT, text=True, **pipes) as process:
        process.stdout.close()
        _, stderr = process.communicate("\n")
    assert (process.returncode, len(stderr.splitlines())) == (0, 1)
    assert (tmp_path / "done").exists()
