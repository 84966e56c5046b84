import errno
import os
from dataclasses import replace
from unittest.mock import Mock

import apache_beam as beam
import pytest
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

from handwriting.datasets.loading import load_labeled_lines
from handwriting.datasets.manifest import read_verified_manifest
from handwriting.utils import storage
from handwriting.utils.errors import UserError
from pipeline.generation import CompleteShard, PartialShard, ShardStats, iterate_samples
from pipeline.job import JobSpec, build_style_sampler
from pipeline.output import OutputDirectory, write_shard
from pipeline.sharding import ShardSpec, plan_shards
from pipeline.transforms import METRICS_NAMESPACE, WorkerError, build_graph, build_stages
from tests.pipeline.utils import prepare_from_arguments, write_corpus
from tests.utils import InProcessRunner, build_recipe, generate_in_process, write_labeled_dataset


@pytest.fixture
def job(tmp_path, monkeypatch):
    """A pen job with two shards of one word each, whose output directory is acquired."""
    monkeypatch.setattr(storage, "FIRST_RETRY_SECONDS", 0)
    corpus = write_corpus(tmp_path, "ba", "hai")
    prepared = prepare_from_arguments("--generator", "pen", "--count", 2, "--text", corpus, "--out", tmp_path / "out")
    with OutputDirectory(prepared.job.output_path).acquire(prepared.manifest):
        yield prepared.job


@pytest.fixture
def mixed_graph():
    """The top-level transforms of the default recipe's graph, by label."""
    pipeline, job = beam.Pipeline(FnApiRunner()), JobSpec(build_recipe())
    build_graph(job, plan_shards(job.recipe), pipeline, None)
    return {part.full_label: part for part in pipeline.transforms_stack[0].parts}


def run_first_shard(job):
    InProcessRunner().run_job(job, plan_shards(job.recipe)[:1])


def make_fsync_fail(monkeypatch, error_number, should_fail):
    """Make `os.fsync` raise whenever `should_fail` returns true for the 1-based call number."""
    fsync, calls = os.fsync, []

    def failing_fsync(descriptor):
        calls.append(descriptor)
        if should_fail(len(calls)):
            raise OSError(error_number, os.strerror(error_number))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", failing_fsync)


def test_build_graph_names_every_stage(mixed_graph):
    expected = "PlanShards SampleText SampleStylesEmuru GenerateEmuru SampleStylesConstant GenerateConstant GeneratePen"
    assert list(mixed_graph) == [*expected.split(), "Augment", "WriteShard"]


def test_build_graph_declares_element_types(mixed_graph):
    element_types = [part.outputs[None].element_type for part in mixed_graph.values()]
    assert element_types[:-1] == [ShardSpec, *[PartialShard] * 6, CompleteShard]


def test_build_stages_omits_generators_without_lines():
    job = JobSpec(build_recipe("count=2"))
    names = [stage.name for stage in build_stages(job, plan_shards(job.recipe))]
    assert names == ["SampleText", "GeneratePen", "Augment", "WriteShard"]


def test_stages_report_beam_metrics(job):
    pipeline = beam.Pipeline(FnApiRunner())
    build_graph(job, plan_shards(job.recipe), pipeline, None)
    metrics = pipeline.run().metrics().query(beam.metrics.MetricsFilter().with_namespace(METRICS_NAMESPACE))
    counters = {(counter.key.step, counter.key.metric.name): counter.result for counter in metrics["counters"]}
    for key in [("SampleText", "texts"), ("GeneratePen", "lines"), ("Augment", "samples"), ("WriteShard", "shards")]:
        assert counters[key] == 2
    timed_stages = {distribution.key.step for distribution in metrics["distributions"]}
    assert timed_stages == {"SampleText", "GeneratePen", "Augment", "WriteShard"}


def test_worker_error_survives_escaping_by_runner():
    message = "'tệp' \"x\": 100% <full>\\\nsecond line"
    assert WorkerError.decode(RuntimeError(repr(repr(WorkerError.encode(UserError(message)))))) == message


def test_run_retries_transient_storage_errors(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "FIRST_RETRY_SECONDS", 0)
    make_fsync_fail(monkeypatch, errno.ETIMEDOUT, lambda call_number: call_number % 5 == 1)
    assert read_verified_manifest(generate_in_process(tmp_path, "--count", 3), with_descriptions=True).count == 3


def test_stage_allows_runner_retry_after_storage_outage(job, monkeypatch):
    make_fsync_fail(monkeypatch, errno.ECONNRESET, lambda call_number: call_number <= 7)
    with pytest.raises(UserError, match=os.strerror(errno.ECONNRESET)):
        run_first_shard(job)
    run_first_shard(job)
    assert (job.output_path / "train-000000.tar").exists()


def test_stage_aborts_other_workers_after_permanent_error(job, monkeypatch):
    make_fsync_fail(monkeypatch, errno.ENOSPC, lambda call_number: call_number == 1)
    for _ in range(2):
        with pytest.raises(UserError, match=os.strerror(errno.ENOSPC)):
            run_first_shard(job)
    assert not (job.output_path / "train-000000.tar").exists()


def test_stage_suggests_fewer_workers_when_cuda_runs_out_of_memory(job, monkeypatch):
    failing_builder = Mock(side_effect=RuntimeError("CUDA error: out of memory"))
    monkeypatch.setattr("pipeline.transforms.build_generator", failing_builder)
    with pytest.raises(UserError, match="fewer --workers"):
        run_first_shard(job)


def test_stage_rejects_directory_without_the_run(job, tmp_path):
    with pytest.raises(UserError, match="does not find this run"):
        run_first_shard(replace(job, output_path=tmp_path / "other"))


def test_stage_rejects_text_that_changed_after_launch(job, tmp_path):
    write_corpus(tmp_path, "một")
    with pytest.raises(UserError, match=r"differ from the launcher's \(text\)"):
        run_first_shard(job)


def test_stage_rejects_other_product_version(job):
    with pytest.raises(UserError, match=r"install the launcher's 0\.0\.1"):
        run_first_shard(replace(job, product_version="0.0.1"))


def test_style_sampler_rejects_reference_that_changed_after_launch(tmp_path):
    job = JobSpec(build_recipe(), load_labeled_lines(write_labeled_dataset(tmp_path, 1, first_seed=98)))
    write_labeled_dataset(tmp_path, 1, first_seed=99)
    style_sampler = build_style_sampler(job, None)
    with pytest.raises(UserError, match=r"0\.png.* changed"):
        style_sampler.sample_reference(0)


def test_read_shard_metadata_matches_stored_copy_of_duplicated_shard(job):
    directory, spec, sample = OutputDirectory(job.output_path), plan_shards(job.recipe)[0], next(iterate_samples(job))
    shard_path, copies = directory.path / spec.file_name, {}
    for text in ("one copy", "another"):
        write_shard(directory, CompleteShard(spec=spec, samples=[replace(sample, text=text)], stats=ShardStats()))
        copies[text] = shard_path.read_bytes()
    for text, content in copies.items():  # either rename may happen last
        shard_path.write_bytes(content)
        [metadata] = directory.read_shard_metadata([spec])
        assert metadata.shard.matches_checksum(directory.path) and metadata.rows.matches_checksum(directory.path)
        assert set(metadata.characters) == set(text)
