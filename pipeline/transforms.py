"""The Beam graph. Each element is a whole shard, and each DoFn wraps a stage of `pipeline.generation`.

    PlanShards > SampleText > SampleStylesEmuru > GenerateEmuru > SampleStylesConstant > GenerateConstant
        > GeneratePen > Augment > WriteShard

Each generator takes its quota from the texts that are still pending, so the generators run in sequence.
"""

import re
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import wraps
from importlib.metadata import version
from typing import Any, cast, override
from urllib.parse import quote, unquote

import apache_beam as beam
import cv2
from apache_beam.metrics import Metrics
from apache_beam.utils.shared import Shared

from handwriting.augment.augmenter import Augmenter
from handwriting.pen.fonts import load_font
from handwriting.utils.errors import UserError
from handwriting.utils.storage import StorageUnavailableError, retry_transient_errors
from pipeline import GeneratorName
from pipeline.generation import CompleteShard, PartialShard, augment_lines, generate_lines, sample_styles, sample_texts
from pipeline.job import (
    JobSpec,
    build_character_filter,
    build_generator,
    build_style_sampler,
    build_text_sampler,
    compute_input_digests,
    has_runner_option,
    limit_torch_threads,
)
from pipeline.output import OutputDirectory, write_shard
from pipeline.sharding import ShardSpec

METRICS_NAMESPACE = "inkmill"

# Components have RNG state and GPU buffers that are not thread-safe, and some runners use several threads.
_PROCESS_LOCK = threading.Lock()
# PyTorch raises OutOfMemoryError only from its allocator, not from CUDA initialization, cuBLAS or cuDNN.
_CUDA_OUT_OF_MEMORY = re.compile(r"CUDA.*out of memory|CU(BLAS|DNN)_STATUS_\w*ALLOC")


class WorkerError(RuntimeError):
    """Carries a `UserError` message from a worker to the launcher.

    Runners keep only the text of an exception, and may escape it, so the message is tagged and percent-encoded.
    """

    @staticmethod
    def encode(error: UserError) -> WorkerError:
        """Return the exception that a worker raises for `error`."""
        return WorkerError(f"<inkmill>{quote(str(error), safe='', errors='replace')}</inkmill>")

    @staticmethod
    def decode(error: Exception) -> str | None:
        """Return the worker's message from a runner's exception, if it contains one."""
        match = re.search(r"<inkmill>([\w%.~-]+)</inkmill>", str(error))
        return unquote(match[1]) if match else None


class _ComponentCache(dict[str, Any]):
    """A worker process's samplers and models. `Shared` needs a subclass, because a dict has no weak references."""


def _initialize_worker(job: JobSpec) -> _ComponentCache:
    """Raise `UserError` unless this process has the launcher's version and input files."""
    load_font.cache_clear()  # a cluster's worker outlives a run, and font files may have changed
    cv2.setNumThreads(1)
    if (worker_version := version("inkmill")) != job.product_version:
        raise UserError(f"a worker has inkmill {worker_version}; install the launcher's {job.product_version} there")
    text_sampler = build_text_sampler(job.recipe)
    digests = compute_input_digests(job, text_sampler)
    del digests["styles"]  # each reference is checked against its own digest when it is loaded
    if changed := [name for name, digest in digests.items() if digest != job.input_digests[name]]:
        raise UserError(
            f"the inputs of a worker differ from the launcher's ({', '.join(changed)}); "
            "do not modify inputs during a run, and give every machine the same files and library versions"
        )
    return _ComponentCache(text_sampler=text_sampler)


def _handle_errors[Method: Callable[..., Any]](method: Method) -> Method:
    """Run a `StageFn` method under the process lock, retry transient errors, and encode `UserError`."""

    @retry_transient_errors  # FnApiRunner and Dask do not retry a failed bundle
    def call_method(stage: StageFn, *arguments: Any) -> Any:
        if message := stage.directory.read_abort_message(stage.job.attempt_id):
            raise UserError(message)
        try:
            return method(stage, *arguments)
        except RuntimeError as error:
            if not _CUDA_OUT_OF_MEMORY.search(str(error)):
                raise
            from models.batching import OUT_OF_MEMORY_MESSAGE  # imported late: it loads torch

            raise UserError(OUT_OF_MEMORY_MESSAGE) from error

    @wraps(method)
    def wrapper(stage: StageFn, *arguments: Any) -> Any:
        with _PROCESS_LOCK:
            try:
                return call_method(stage, *arguments)
            except UserError as error:
                if not isinstance(error, StorageUnavailableError):  # the runner may retry that on another worker
                    with suppress(UserError):
                        stage.directory.write_abort_message(stage.job.attempt_id, str(error))
                raise WorkerError.encode(error) from error

    return cast(Method, wrapper)


def _record_time[Method: Callable[..., Any]](process: Method) -> Method:
    """Record the duration of `process` in a Beam metric, and in the stats of the shards that it returns."""

    @wraps(process)
    def wrapper(stage: StageFn, element: Any) -> list[Any]:
        start_time = time.perf_counter()
        shards = process(stage, element) or []
        seconds = time.perf_counter() - start_time
        Metrics.distribution(METRICS_NAMESPACE, "shard_milliseconds").update(round(1000 * seconds))
        return [
            replace(shard, stats=replace(shard.stats, stage_seconds=shard.stats.stage_seconds | {stage.name: seconds}))
            for shard in shards
        ]

    return cast(Method, wrapper)


def _increment_counter(name: str, amount: int = 1) -> None:
    Metrics.counter(METRICS_NAMESPACE, name).inc(amount)


class StageFn(beam.DoFn):  # type: ignore[misc]
    """Base class of the stages. `name` is the label in the graph, the metrics and the report."""

    name: str

    def __init__(self, job: JobSpec, shared: Shared) -> None:
        self.job = job
        self.directory = OutputDirectory(job.output_path)
        self._shared = shared

    def get_component[Component](self, key: str, build: Callable[..., Component], *arguments: Any) -> Component:
        """Return `build(*arguments)`, cached per process, because Dask calls `setup` again for every shard."""
        self._components = self._shared.acquire(lambda: _initialize_worker(self.job))
        if key not in self._components:
            self._components[key] = build(*arguments)
        return cast(Component, self._components[key])

    def is_shard_written(self, spec: ShardSpec) -> bool:
        """Return whether the shard exists. Runners repeat finished work, for example after a worker dies."""
        if not self.directory.belongs_to_run(self.job.run_id):
            raise UserError(
                f"{self.directory.path}: a worker does not find this run there; "
                "--out must be on object storage, or have the same path on every machine"
            )
        return self.directory.has_shard(spec)


class SampleTextFn(StageFn):
    """Samples the text of every line of a shard, and drops shards that are already written."""

    name = "SampleText"

    @override
    @_handle_errors
    def setup(self) -> None:
        self._text_sampler = self.get_component("text_sampler", build_text_sampler, self.job.recipe)

    @override
    @_handle_errors
    @_record_time
    def process(self, spec: ShardSpec) -> list[PartialShard]:
        if self.is_shard_written(spec):
            _increment_counter("skipped_shards")
            return []
        _increment_counter("texts", len(spec.sample_indices))
        return [sample_texts(spec, self._text_sampler)]


class SampleStylesFn(StageFn):
    """Samples the style references for one neural generator."""

    def __init__(self, job: JobSpec, shared: Shared, generator_name: GeneratorName) -> None:
        super().__init__(job, shared)
        self.name = f"SampleStyles{generator_name.title()}"
        self._generator_name = generator_name

    @override
    @_handle_errors
    def setup(self) -> None:
        job, name = self.job, self._generator_name
        text_sampler = self.get_component("text_sampler", build_text_sampler, job.recipe)
        self._style_sampler = self.get_component(f"{name}_styles", build_style_sampler, job, text_sampler)
        self._supports_character = self.get_component(f"{name}_filter", build_character_filter, job.recipe, name)

    @override
    @_handle_errors
    @_record_time
    def process(self, shard: PartialShard) -> list[PartialShard]:
        shard = sample_styles(shard, self._generator_name, self._supports_character, self._style_sampler)
        _increment_counter("style_references", len(shard.styles))
        return [shard]


def _find_cpu_fallback_reason(job: JobSpec) -> str | None:
    """Return why --device auto selects the CPU. A missing GPU is reported only for a runner's workers."""
    import torch  # imported late: pen-only runs do not load it

    from models.device import find_gpu_error

    if job.device != "auto":
        return None
    is_gpu_missing = has_runner_option(job.beam_arguments) and not torch.cuda.is_available()
    return find_gpu_error() or ("PyTorch finds no GPU" if is_gpu_missing else None)


class GenerateFn(StageFn):
    """Renders one generator's quota of a shard. Generation, read-back and retries form a loop within this stage."""

    def __init__(self, job: JobSpec, shared: Shared, generator_name: GeneratorName) -> None:
        super().__init__(job, shared)
        self.name = f"Generate{generator_name.title()}"
        self.is_neural = generator_name in job.recipe.neural_generators
        self._generator_name = generator_name

    @override
    @_handle_errors
    def setup(self) -> None:
        job, name = self.job, self._generator_name
        if self.is_neural:
            limit_torch_threads()
        self._text_sampler = self.get_component("text_sampler", build_text_sampler, job.recipe)
        self._style_sampler = self.get_component(f"{name}_styles", build_style_sampler, job, self._text_sampler)
        self._generator = self.get_component(name, build_generator, job, name)
        self._cpu_fallback = _find_cpu_fallback_reason(job) if self.is_neural else None

    @override
    @_handle_errors
    @_record_time
    def process(self, shard: PartialShard) -> list[PartialShard]:
        name = self._generator_name
        if self.is_neural:
            limit_torch_threads()  # a runner may call `process` from another thread than `setup`
        shard = generate_lines(shard, name, self._generator, self._text_sampler, self._style_sampler)
        if stats := shard.stats.generation.get(name):
            _increment_counter("lines", shard.spec.quotas[name])
            _increment_counter("failed_lines", shard.stats.failed_line_counts[name])
            _increment_counter("attempted_words", stats.attempted)
            _increment_counter("rejected_words", stats.rejected.total())
        return [replace(shard, stats=replace(shard.stats, cpu_fallback=self._cpu_fallback or shard.stats.cpu_fallback))]


class AugmentFn(StageFn):
    """Turns a shard's ink masks into augmented JPEG samples."""

    name = "Augment"

    @override
    @_handle_errors
    def setup(self) -> None:
        self._augmenter = self.get_component("augmenter", Augmenter, self.job.recipe.augment, self.job.recipe.height)

    @override
    @_handle_errors
    @_record_time
    def process(self, shard: PartialShard) -> list[CompleteShard]:
        _increment_counter("samples", len(shard.lines))
        return [augment_lines(shard, self._augmenter)]


class WriteShardFn(StageFn):
    """Writes a shard's tar file, index rows and metadata."""

    name = "WriteShard"

    @override
    @_handle_errors
    @_record_time
    def process(self, shard: CompleteShard) -> None:
        if not self.is_shard_written(shard.spec):
            metadata = write_shard(self.directory, shard)
            _increment_counter("shards")
            _increment_counter("bytes", metadata.shard.size)


def build_stages(job: JobSpec, shard_specs: Sequence[ShardSpec]) -> list[StageFn]:
    """Return the DoFns in pipeline order, without generators that have no lines in `shard_specs`."""
    shared = Shared()
    job_without_styles = replace(job, style_lines=())  # each DoFn is serialized with its job
    stages: list[StageFn] = [SampleTextFn(job_without_styles, shared)]
    for name in job.recipe.generator_fractions:
        if not any(spec.quotas[name] for spec in shard_specs):
            continue
        if name in job.recipe.neural_generators:
            stages += [SampleStylesFn(job, shared, name), GenerateFn(job, shared, name)]
        else:
            stages.append(GenerateFn(job_without_styles, shared, name))
    return [*stages, AugmentFn(job_without_styles, shared), WriteShardFn(job_without_styles, shared)]


def build_graph(job: JobSpec, shard_specs: Sequence[ShardSpec], pipeline: Any, accelerator: str | None) -> None:
    """Add the transforms to `pipeline`. `accelerator` is the resource hint for the neural generators."""
    stages = build_stages(job, shard_specs)
    gpu_stages = [stage for stage in stages if accelerator and isinstance(stage, GenerateFn) and stage.is_neural]
    shards = pipeline | "PlanShards" >> beam.Create(shard_specs, reshuffle=True)
    for stage in stages:
        transform = beam.ParDo(stage)
        if stage in gpu_stages:
            transform = transform.with_resource_hints(accelerator=accelerator)
        shards |= stage.name >> transform
        if gpu_stages and stage is gpu_stages[-1]:
            # Dataflow would otherwise fuse the remaining stages with this one, and run them on its GPU workers.
            shards |= "BreakFusion" >> beam.Reshuffle()
