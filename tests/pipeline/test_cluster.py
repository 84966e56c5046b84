"""Runs on a Dask cluster of separate processes on loopback."""

import os
import shutil
import subprocess
from contextlib import contextmanager

import pytest
from distributed import Client

from handwriting.datasets.manifest import read_verified_manifest
from tests.utils import (
    PLUS_GLYPH,
    ROOT,
    SENTENCES,
    build_command,
    generate_in_process,
    generate_run,
    read_shard_bytes,
    start_run,
    wait_until,
    write_font,
)

pytestmark = pytest.mark.integration


@contextmanager
def start_dask_process(directory, *arguments):
    """Start a scheduler or worker that shares neither its working directory nor its cache with the launcher."""
    directory.mkdir()
    environment = os.environ | {
        "PYTHONPATH": str(ROOT),
        "INKMILL_CACHE": str(directory / "cache"),
        "DASK_TEMPORARY_DIRECTORY": str(directory),
    }
    loopback_options = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    with subprocess.Popen(
        build_command("dask", *arguments, *loopback_options), cwd=directory, env=environment
    ) as process:
        try:
            yield process
        finally:
            process.kill()


class Cluster:
    def __init__(self, directory):
        self.directory, self.scheduler_file = directory, directory / "scheduler.json"

    def start_scheduler(self):
        arguments = ["scheduler", "--port", 0, "--scheduler-file", self.scheduler_file]
        return start_dask_process(self.directory / "scheduler", *arguments)

    def start_worker(self, name):
        # Two threads, to check that stages in one process do not interfere.
        arguments = ["worker", "--scheduler-file", self.scheduler_file, "--no-nanny", "--nthreads", 2]
        return start_dask_process(self.directory / name, *arguments)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, s3):
    cluster = Cluster(tmp_path_factory.mktemp("cluster"))
    with cluster.start_scheduler() as scheduler:
        wait_until(cluster.scheduler_file.exists, scheduler)
        with cluster.start_worker("permanent"), Client(scheduler_file=cluster.scheduler_file) as cluster.client:
            cluster.options = ["--runner", "DaskRunner", "--dask_client_address", cluster.client.scheduler.address]
            yield cluster


def test_dask_run_gives_same_bytes_as_local_run_despite_worker_loss(cluster, default_run, tmp_path):
    def have_all_workers_loaded_models():
        return all(cluster.client.run(lambda: "models.emuru.model" in __import__("sys").modules).values())

    with cluster.start_worker("killed") as killed_worker:
        cluster.client.wait_for_workers(2, timeout=60)
        launcher = start_run(tmp_path, "--count", 100, *cluster.options)
        wait_until(have_all_workers_loaded_models, launcher)
        killed_worker.kill()
        assert len(read_shard_bytes(tmp_path)) < 8
        _, stderr = launcher.communicate(timeout=180)
    assert launcher.returncode == 0, stderr
    assert read_shard_bytes(tmp_path) == read_shard_bytes(default_run[0])


def test_dask_run_needs_only_object_storage(cluster, bucket, real_directory, tmp_path):
    inputs = shutil.copytree(real_directory, tmp_path / "in/styles").parent
    shutil.copytree(ROOT / "models/weights/constant", inputs / "weights")
    (inputs / "fonts").mkdir()
    write_font(inputs / "fonts/plus.ttf", {"+": PLUS_GLYPH})
    (inputs / "text.txt").write_text("\n".join(SENTENCES), encoding="utf-8")
    (inputs / "recipe.yaml").write_text(
        "extends: vietnamese\ntext: {files: [text.txt]}\nshards: {count: 2}\n"
        "generators: {emuru: {share: 0}, constant: {share: 0.3, checkpoint: weights}}"
    )
    bucket.fs.put(str(inputs), (bucket / "in").path, recursive=True)

    def build_arguments(root):
        return ["--recipe", root / "recipe.yaml", "--styles", root / "styles", "--fonts", root / "fonts", "--count", 8]

    generate_in_process(tmp_path / "out", *build_arguments(inputs), generator=None)
    shutil.rmtree(inputs)
    generate_run(bucket / "out", *build_arguments(bucket / "in"), *cluster.options)
    assert read_shard_bytes(bucket / "out") == read_shard_bytes(tmp_path / "out")
    assert read_verified_manifest(bucket / "out", with_descriptions=True).generators == {"constant": 2, "pen": 6}
