"""Interrupted, corrupt and conflicting runs."""

import os
import resource
import shutil
import signal
import subprocess
from types import SimpleNamespace

import psutil
import pytest

from benchmarks.kills import compute_output_digests, run_with_random_kills
from handwriting.utils.errors import UserError
from pipeline.output import OutputDirectory
from pipeline.verify import verify
from tests.pipeline.utils import prepare_from_arguments, write_corpus
from tests.utils import build_command, generate_in_process, read_shard_bytes, restore_sigint_handler, start_run

RUN_OPTIONS = ["--generator", "pen", "--count", "800", "--workers", "2"]


def take_snapshot(directory):
    paths = [directory, *directory.rglob("*")]
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in paths}


@pytest.fixture(scope="module")
def uninterrupted_run(tmp_path_factory):
    return generate_in_process(tmp_path_factory.mktemp("uninterrupted"), *RUN_OPTIONS)


@pytest.fixture(scope="module", params=[signal.SIGKILL, signal.SIGINT], ids=["kill", "ctrl_c"])
def interrupted_run(request, tmp_path_factory):
    """A run that received a signal after its first shard."""
    directory = tmp_path_factory.mktemp("interrupted")
    launcher = start_run(directory, *RUN_OPTIONS, start_new_session=True, preexec_fn=restore_sigint_handler)
    children = psutil.Process(launcher.pid).children(recursive=True)
    connections = [connection for child in children for connection in child.net_connections()]
    send_signal = os.kill if request.param == signal.SIGKILL else os.killpg  # a terminal signals the process group
    send_signal(launcher.pid, request.param)
    _, stderr = launcher.communicate(timeout=60)
    return SimpleNamespace(
        directory=directory,
        signal=request.param,
        exit_code=launcher.returncode,
        stderr=stderr,
        children=children,
        listening_ips=[connection.laddr.ip for connection in connections if connection.status == psutil.CONN_LISTEN],
    )


@pytest.fixture
def corrupt_run(uninterrupted_run, tmp_path):
    """A copy with a flipped bit in shard 1, a truncated shard 3, no shard 4, and corrupt index files."""
    directory = shutil.copytree(uninterrupted_run, tmp_path / "copy")
    content = bytearray((directory / "train-000001.tar").read_bytes())
    content[2000] ^= 1
    (directory / "train-000001.tar").write_bytes(content)
    os.truncate(directory / "train-000003.tar", 20480)
    (directory / "train-000004.tar").unlink()
    for path in (directory / "index.parquet", next(directory.glob(".inkmill/000006-*.parquet"))):
        path.write_text("corrupt")
    return directory


@pytest.mark.integration
def test_run_listens_only_on_loopback(interrupted_run):
    assert interrupted_run.listening_ips
    assert all(address.endswith(("127.0.0.1", "::1")) for address in interrupted_run.listening_ips)


@pytest.mark.integration
def test_interrupted_run_exits_without_traceback_or_orphans(interrupted_run):
    assert "Traceback" not in interrupted_run.stderr
    if interrupted_run.signal == signal.SIGINT:
        assert interrupted_run.exit_code == 130
        assert interrupted_run.stderr.splitlines()[-1].startswith("Interrupted.")
    _, survivors = psutil.wait_procs(interrupted_run.children, timeout=3)
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in survivors)


@pytest.mark.integration
def test_interrupted_run_leaves_only_complete_shards(interrupted_run, uninterrupted_run):
    assert read_shard_bytes(interrupted_run.directory).items() < read_shard_bytes(uninterrupted_run).items()
    with pytest.raises(UserError, match=r"unfinished|incomplete"):
        verify([str(interrupted_run.directory)])


@pytest.mark.integration
def test_interrupted_run_resumes_to_same_bytes(interrupted_run, uninterrupted_run, tmp_path, log):
    directory = shutil.copytree(interrupted_run.directory, tmp_path / "copy")
    modification_times = {path: path.stat().st_mtime_ns for path in directory.glob("*.tar")}
    generate_in_process(directory, *RUN_OPTIONS)
    assert f"Resuming: {len(modification_times)} of 8" in log.text
    assert modification_times == {path: path.stat().st_mtime_ns for path in modification_times}
    assert compute_output_digests(directory) == compute_output_digests(uninterrupted_run)


@pytest.mark.integration
def test_run_continues_after_worker_is_killed(uninterrupted_run, tmp_path):
    launcher = start_run(tmp_path, *RUN_OPTIONS)
    [beam_process] = [
        child for child in psutil.Process(launcher.pid).children() if "pipeline.runner" in child.cmdline()[-2]
    ]
    next(worker for worker in beam_process.children() if worker.cmdline() == beam_process.cmdline()).kill()
    _, stderr = launcher.communicate(timeout=120)
    assert launcher.returncode == 0, stderr
    assert "A worker died" in stderr
    assert compute_output_digests(tmp_path) == compute_output_digests(uninterrupted_run)


@pytest.mark.integration
def test_run_gives_same_bytes_despite_random_kills(uninterrupted_run, tmp_path):
    # With this seed, the kills are at most 4.5 seconds apart, so that all three fall within the run.
    assert (
        run_with_random_kills(
            ["--recipe", "vietnamese", *RUN_OPTIONS], tmp_path, uninterrupted_run, max_kills=3, seed=83
        )
        == 3
    )


def test_verify_lists_corrupt_and_missing_files(corrupt_run):
    with pytest.raises(UserError, match=r": train-000001.tar, train-000003.tar, train-000004.tar, index.parquet[;.]"):
        verify([str(corrupt_run)])


def test_verify_rejects_corrupt_manifest(corrupt_run):
    (corrupt_run / "manifest.json").write_text("{")
    with pytest.raises(UserError, match=r"manifest\.json"):
        verify([str(corrupt_run)])


def test_run_regenerates_only_corrupt_shards(corrupt_run, uninterrupted_run, log):
    (corrupt_run / "manifest.json").write_text("{")
    modification_time = (corrupt_run / "train-000006.tar").stat().st_mtime_ns
    generate_in_process(corrupt_run, *RUN_OPTIONS)
    assert "5 of 8" in log.text
    assert compute_output_digests(corrupt_run) == compute_output_digests(uninterrupted_run)
    assert (corrupt_run / "train-000006.tar").stat().st_mtime_ns == modification_time


def test_run_keeps_valid_shards_of_copy_without_hidden_files(uninterrupted_run, tmp_path, log):
    ignore = shutil.ignore_patterns(".*", "train-000002.tar")
    directory = generate_in_process(shutil.copytree(uninterrupted_run, tmp_path / "copy", ignore=ignore), *RUN_OPTIONS)
    assert "7 of 8" in log.text
    assert compute_output_digests(directory) == compute_output_digests(uninterrupted_run)


@pytest.mark.integration
def test_run_reports_full_disk_and_leaves_resumable_directory(uninterrupted_run, tmp_path):
    result = subprocess.run(
        build_command("pipeline.run", "--recipe", "vietnamese", "--out", tmp_path, *RUN_OPTIONS),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000)),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1
    assert ".tar: cannot be written (File too large)" in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr
    assert not read_shard_bytes(tmp_path)
    assert compute_output_digests(generate_in_process(tmp_path, *RUN_OPTIONS)) == compute_output_digests(
        uninterrupted_run
    )


def test_run_rejects_directory_that_another_run_has_locked(tmp_path):
    prepared = prepare_from_arguments(*RUN_OPTIONS)
    with OutputDirectory(tmp_path).acquire(prepared.manifest), pytest.raises(UserError, match="another run"):
        generate_in_process(tmp_path, *RUN_OPTIONS)


@pytest.mark.parametrize(("options", "key"), [(["--seed", "1"], "seed"), (["--set", "augment.blur=0"], "augment")])
def test_run_rejects_directory_of_other_recipe_without_modifying_it(uninterrupted_run, options, key):
    snapshot = take_snapshot(uninterrupted_run)
    with pytest.raises(UserError, match=rf"other settings \({key}\)"):
        generate_in_process(uninterrupted_run, *RUN_OPTIONS, *options)
    assert take_snapshot(uninterrupted_run) == snapshot


def test_run_id_depends_on_text_content_but_not_path(tmp_path):
    corpus = write_corpus(tmp_path, "một")
    generate_in_process(tmp_path / "out", "--count", 1, "--text", corpus)
    generate_in_process(tmp_path / "out", "--count", 1, "--text", corpus.rename(tmp_path / "moved.txt"))
    with pytest.raises(UserError, match=r"other settings \(text\)"):
        generate_in_process(tmp_path / "out", "--count", 1, "--text", write_corpus(tmp_path, "hai"))


def test_run_rejects_directory_with_foreign_shard_without_modifying_it(tmp_path):
    (tmp_path / "train-000000.tar").write_text("user's file")
    snapshot = take_snapshot(tmp_path)
    with pytest.raises(UserError, match="already contains"):
        generate_in_process(tmp_path, *RUN_OPTIONS)
    assert take_snapshot(tmp_path) == snapshot
