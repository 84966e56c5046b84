"""Runs, locks and loaders on object storage, against an S3 server on loopback."""

import threading
from importlib import import_module

import pytest

from handwriting.datasets.loading import load_labeled_lines
from handwriting.datasets.synthetic import open_shards
from handwriting.utils import locking
from handwriting.utils.cache import fetch_local_path
from handwriting.utils.errors import UserError
from handwriting.utils.locking import lock_directory
from handwriting.utils.storage import list_names
from pipeline.verify import verify
from tests.utils import generate_in_process, generate_run, read_run_samples, read_shard_bytes

pytestmark = pytest.mark.integration


@pytest.fixture
def short_leases(monkeypatch):
    monkeypatch.setattr(locking, "_HEARTBEAT_SECONDS", 0.2)
    monkeypatch.setattr(locking, "LEASE_TIMEOUT_SECONDS", 3)


def test_run_on_object_storage_is_readable(bucket):
    generate_run(directory := bucket / "a run", "--generator", "pen", "--count", 16, "--workers", 2)
    texts = [sample.text for sample in read_run_samples(directory)]
    assert len(texts) == 16
    assert [line.text for line in load_labeled_lines(directory)] == texts
    assert [line.text for line in open_shards(directory, "")[0]] == texts


def test_run_on_object_storage_regenerates_corrupt_shard(bucket, log):
    expected = read_shard_bytes(directory := generate_in_process(bucket / "out", "--count", 3))
    (directory / "train-000002.tar").write_bytes(b"corrupt")
    with pytest.raises(UserError, match="train-000002"):
        verify([str(directory)])
    assert read_shard_bytes(generate_in_process(directory, "--count", 3)) == expected
    assert "2 of 3" in log.text


def test_run_on_object_storage_rejects_other_recipe(bucket):
    directory = generate_in_process(bucket / "out", "--count", 1)
    with pytest.raises(UserError, match=r"other settings \(seed\)"):
        generate_in_process(directory, "--count", 1, "--seed", 1)


@pytest.mark.parametrize(
    ("option", "cause"), [("--out", "cannot be written"), ("--text", "cannot be read"), ("--fonts", "cannot be read")]
)
def test_run_reports_missing_bucket_without_creating_it(bucket, option, cause):
    with pytest.raises(UserError, match=f"s3://absent/x.*{cause}"):
        generate_in_process(bucket / "out", option, "s3://absent/x")
    assert "absent" not in bucket.fs.ls("")
    assert not list_names(bucket)


@pytest.mark.parametrize(
    ("module", "arguments"), [("models.train", ["reader"]), ("ocr_eval.lift", ["--shards", "shards"])]
)
def test_training_command_rejects_url_as_output(bucket, module, arguments):
    command_function = getattr(import_module(module), module.rpartition(".")[2])
    with pytest.raises(UserError, match="--out: object storage cannot be used here"):
        command_function([*arguments, "--out", str(bucket / "out")])


def test_lock_directory_admits_one_of_two_simultaneous_runs(bucket, short_leases):
    errors, acquisitions, barrier = [], [], threading.Barrier(2, timeout=30)

    def acquire_lock():
        try:
            with lock_directory(bucket / "out"):
                acquisitions.append(True)
                barrier.wait()
        except UserError as error:
            errors.append(str(error))
            barrier.wait()

    thread = threading.Thread(target=acquire_lock)
    thread.start()
    acquire_lock()
    thread.join()
    assert len(acquisitions) == 1
    assert "another run" in errors[0]


def test_lock_directory_removes_stale_lease(bucket, short_leases):
    (bucket / "out/.lock/stale").write_text("held 1")
    with lock_directory(bucket / "out"):
        assert "stale" not in list_names(bucket / "out/.lock")
    assert not list_names(bucket / "out")


def test_lock_directory_excludes_second_run_despite_uploaded_lock_file(bucket, short_leases):
    (bucket / "out/.lock").write_bytes(b"")
    with lock_directory(bucket / "out"), pytest.raises(UserError, match="another run"), lock_directory(bucket / "out"):
        pass


def test_fetch_local_path_takes_brackets_literally_and_skips_directory_markers(bucket):
    for key in ("fonts/", "fonts/Caveat[wght].ttf"):
        bucket.fs.call_s3(
            "put_object", Bucket=bucket.path.strip("/"), Key=key, Body=b"" if key.endswith("/") else b"font"
        )
    assert fetch_local_path(bucket / "fonts/Caveat[wght].ttf").read_bytes() == b"font"
    assert [path.name for path in fetch_local_path(bucket / "fonts").iterdir()] == ["Caveat[wght].ttf"]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_mixed_lines_reads_object_storage_in_forked_worker(bucket, real_directory, tmp_path):
    from torch.utils.data import DataLoader

    from models.loader import MixedLines

    bucket.fs.put(str(generate_in_process(tmp_path, "--count", 2)), (bucket / "run").path, recursive=True)
    bucket.fs.put(str(real_directory), (bucket / "real").path, recursive=True)
    lines = MixedLines(str(bucket / "run"), str(bucket / "real"), total=4, shares=(1, 0))
    assert list(DataLoader(lines, None, num_workers=1, multiprocessing_context="fork", collate_fn=tuple)) == list(lines)
