import logging
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from handwriting.utils.cli import Parser, get_command_name, run_command
from handwriting.utils.errors import UserError


def log_records(arguments):
    logging.getLogger("pipeline.run").debug("detail")
    logging.getLogger("pipeline.run").info("progress")
    logging.getLogger("models.train").warning("warning")
    logging.getLogger("library").info("library progress")
    logging.getLogger("library").error("library error")


def raise_user_error(arguments):
    raise UserError(f"{arguments[0]}: 100% empty;\n  add rows")


def test_run_command_routes_each_log_record_once_when_called_repeatedly(capsys):
    for _ in range(2):
        assert run_command(log_records, []) == 0
        assert capsys.readouterr() == ("progress\n", "warning\nlibrary error\n")


def test_run_command_reports_user_error_as_one_line(capsys):
    assert run_command(raise_user_error, ["a.csv"]) == 1
    assert capsys.readouterr() == ("", "error: a.csv: 100% empty; add rows\n")


@pytest.mark.integration
def test_run_command_finishes_logging_after_stdout_closes():
    code = (
        "import logging; from handwriting.utils.cli import run_command; logger = logging.getLogger(__name__); "
        "raise SystemExit(run_command(lambda _: [input(), logger.info('a'), logger.info('b'), logger.warning('done')]))"
    )
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", code], cwd=Path(__file__).parents[3], text=True, **pipes) as process:
        process.stdout.close()
        _, stderr = process.communicate("\n", timeout=60)
    assert process.returncode == 0
    assert stderr.splitlines() == ["Standard output was closed. The command continues without it.", "done"]


@pytest.mark.parametrize(
    ("script", "expected"),
    [("/venv/bin/inkmill", "inkmill lift"), ("/inkmill/run.py", f"{shlex.quote(sys.executable)} -m ocr_eval.lift")],
)
def test_get_command_name_matches_invocation(monkeypatch, script, expected):
    monkeypatch.setattr(sys, "argv", [script])
    assert get_command_name("ocr_eval.lift") == expected


@pytest.mark.parametrize(("script", "expected"), [("inkmill", "inkmill run"), ("run.py", "python -m pipeline.run")])
def test_parser_error_names_command_as_invoked(monkeypatch, script, expected):
    monkeypatch.setattr(sys, "argv", [script])
    with pytest.raises(UserError, match=f"see {expected} --help"):
        Parser("pipeline.run", None).parse_args(["--unknown"])
