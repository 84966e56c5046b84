"""The Beam subprocess: it configures the runner, runs the graph, and reports to `pipeline.supervisor`.

The default runner is FnApiRunner, because DirectRunner downloads a binary. This is the only module that uses
private APIs of Beam and gRPC; check it when you raise their upper version bounds in pyproject.toml.
"""

import json
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from multiprocessing.process import BaseProcess
from typing import Any, NoReturn, override

import apache_beam as beam
import grpc
import psutil
from apache_beam.options.pipeline_options import DirectOptions, PipelineOptions, StandardOptions, _BeamArgumentParser
from apache_beam.portability import python_urns
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.runners.portability.fn_api_runner.worker_handlers import GrpcWorkerHandler, WorkerHandler
from apache_beam.runners.portability.portable_runner import PortableRunner
from apache_beam.runners.runner import PipelineState
from apache_beam.runners.worker.sdk_worker import SdkHarness
from apache_beam.transforms.environments import SubprocessSDKEnvironment
from grpc._server import _Server
from tenacity import Retrying, retry_if_exception, retry_if_result, stop_after_delay, wait_fixed

from handwriting.utils.cli import count_usable_cores
from handwriting.utils.errors import UserError
from pipeline.supervisor import Event, terminate_descendants

type EventSender = Callable[[Event, str], None]
type GraphBuilder = Callable[[Any, str | None], None]  # takes the pipeline and the accelerator hint

_POLL_SECONDS = 2
_PARENT_POLL_SECONDS = 0.1
_RECONNECT_TIMEOUT_SECONDS = 600
_MAX_CRASH_MESSAGE_LENGTH = 300
_TRANSIENT_GRPC_CODES = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.INTERNAL)


def find_unknown_options(arguments: list[str]) -> list[str]:
    """Return the `arguments` that none of Beam's option classes accepts."""
    if any(argument.startswith("--dask_") or "daskrunner" in argument.lower() for argument in arguments):
        if not find_spec("distributed"):
            raise UserError('DaskRunner requires Dask; pip install "inkmill[cluster]", here and on the workers')
        import_module("apache_beam.runners.dask.dask_runner")  # registers its options
    for options_class in PipelineOptions.__subclasses__():
        if "_add_argparse_args" in vars(options_class):
            parser = _BeamArgumentParser(allow_abbrev=False)
            options_class._add_argparse_args(parser)
            _, arguments = parser.parse_known_args(arguments)
    return arguments


def _exit_with_parent(parent_id: int) -> None:
    """Start a thread that ends this process and its descendants when the process `parent_id` ends."""

    def monitor_parent() -> None:
        try:
            parent = psutil.Process(parent_id)
            while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
                time.sleep(_PARENT_POLL_SECONDS)
        finally:
            terminate_descendants(os.getpid())
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_DFL)  # the launcher reports Ctrl-C
    threading.Thread(target=monitor_parent, daemon=True).start()


def _run_worker(parent_id: int, connection_queue: Any) -> None:
    _exit_with_parent(parent_id)
    control_address, worker_id = connection_queue.get()
    SdkHarness(control_address, worker_id=worker_id).run()


def _monitor_worker(worker: BaseProcess) -> None:
    worker.join()
    if worker.exitcode:
        raise ChildProcessError(f"worker {worker.pid} exited with code {worker.exitcode}")


def _create_local_runner(worker_count: int) -> Any:
    """Return a FnApiRunner whose workers are forked where that is safe, which saves importing every library again.

    Call this before gRPC is first used, because gRPC does not survive a fork. A worker's death raises in a thread.
    """
    if worker_count == 1:
        return FnApiRunner()
    context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    connection_queue = context.SimpleQueue()
    arguments = (os.getpid(), connection_queue)
    workers = [context.Process(target=_run_worker, args=arguments, daemon=True) for _ in range(worker_count)]
    for worker in workers:
        worker.start()
    for worker in workers:
        threading.Thread(target=_monitor_worker, args=(worker,), daemon=True).start()

    class PreforkedWorkerHandler(GrpcWorkerHandler):  # type: ignore[misc]
        @override
        def start_worker(self) -> None:
            connection_queue.put((self.control_address, self.worker_id))

        @override
        def stop_worker(self) -> None:
            pass  # a worker exits when its connection closes

    WorkerHandler.register_environment(python_urns.SUBPROCESS_SDK, bytes)(
        lambda _command, *handler_arguments: PreforkedWorkerHandler(*handler_arguments)
    )
    return FnApiRunner(default_environment=SubprocessSDKEnvironment.from_command_string("unused"))


@contextmanager
def _bind_grpc_to_loopback() -> Iterator[None]:
    """Keep FnApiRunner from opening its unauthenticated worker ports on every network interface."""
    add_port = _Server.add_insecure_port
    _Server.add_insecure_port = lambda server, address: add_port(server, address.replace("[::]", "localhost"))
    try:
        yield
    finally:
        _Server.add_insecure_port = add_port


def _report_missing_dask_workers(client: Any, send_event: EventSender, stop_event: threading.Event) -> None:
    had_workers = True
    with suppress(Exception):  # the main thread reports a lost scheduler
        while not stop_event.is_set():
            has_workers = bool(client.nthreads())
            if had_workers and not has_workers:
                send_event("notice", f"Waiting for Dask workers. Start one: dask worker {client.scheduler.address}")
            had_workers = has_workers
            stop_event.wait(_POLL_SECONDS)


def _run_on_dask(build_graph: GraphBuilder, options: Any, worker_count: int, send_event: EventSender) -> None:
    # Imported late: Dask is an optional dependency.
    from apache_beam.runners.dask.dask_runner import DaskOptions, DaskRunner
    from distributed import LocalCluster

    dask_options = options.view_as(DaskOptions)
    if not (dask_options.npartitions or dask_options.partition_size):
        dask_options.partition_size = 1  # the default gives 128 shards to one worker
    with ExitStack() as stack:
        if not (dask_options.address or dask_options.scheduler_file):
            cluster = LocalCluster(n_workers=worker_count, threads_per_worker=1, dashboard_address="127.0.0.1:0")
            dask_options.address = stack.enter_context(cluster).scheduler_address
        pipeline = beam.Pipeline(DaskRunner(), options)
        build_graph(pipeline, None)
        result = pipeline.run(test_runner_api=False)
        stack.enter_context(result.client)
        stack.callback((stop_event := threading.Event()).set)
        arguments = (result.client, send_event, stop_event)
        threading.Thread(target=_report_missing_dask_workers, args=arguments, daemon=True).start()
        result.wait_until_finish()


def _is_transient_error(error: Any) -> bool:
    return error.code() in _TRANSIENT_GRPC_CODES if isinstance(error, grpc.RpcError) else isinstance(error, OSError)


def _wait_for_remote_job(result: Any, job_id: str) -> None:
    """Poll the job's state, because Beam's `wait_until_finish` fails at the first dropped connection."""
    wait, timeout = wait_fixed(_POLL_SECONDS), stop_after_delay(_RECONNECT_TIMEOUT_SECONDS)
    reconnect = Retrying(retry=retry_if_exception(_is_transient_error), stop=timeout, wait=wait, reraise=True)
    poll = Retrying(retry=retry_if_result(lambda state: not PipelineState.is_terminal(state)), wait=wait)
    try:
        state = poll(reconnect, lambda: result.state)
    except Exception as error:  # each runner's client raises its own exception types
        hint = "it may still be running, so cancel it on the runner before you repeat the command"
        with suppress(Exception):
            result.cancel()
            hint = "its cancellation was requested; repeat the command to resume"
        cause = error.details() if isinstance(error, grpc.RpcError) else error
        raise UserError(f"job {job_id}: the runner does not report its state ({cause}); {hint}") from error
    if state != PipelineState.DONE:
        result.wait_until_finish()  # raises with the runner's error message
        raise UserError(f"job {job_id}: ended in state {state}; repeat the command to resume")


def _pop_accelerator_hint(standard_options: Any) -> str | None:
    """Remove `--resource_hint accelerator=VALUE`, which Beam would apply to every transform, and return VALUE."""
    prefix, hints = "accelerator=", standard_options.resource_hints
    standard_options.resource_hints = [hint for hint in hints if not hint.startswith(prefix)]
    return next((hint.removeprefix(prefix) for hint in reversed(hints) if hint.startswith(prefix)), None)


def run_graph(
    build_graph: GraphBuilder, worker_count: int, beam_arguments: Sequence[str], send_event: EventSender
) -> None:
    """Build a pipeline with `build_graph`, and run it to completion on the runner that `beam_arguments` select."""
    # By default Flink starts one Python process for each task manager, and a process works on one shard at a time.
    options = PipelineOptions([f"--direct_num_workers={worker_count}", "--sdk_worker_parallelism=0", *beam_arguments])
    standard_options = options.view_as(StandardOptions)
    runner_name, accelerator = standard_options.runner or "", _pop_accelerator_hint(standard_options)
    if "dask" in runner_name.lower():
        _run_on_dask(build_graph, options, worker_count, send_event)
        return
    local_worker_count = options.view_as(DirectOptions).direct_num_workers or count_usable_cores()
    runner = None if runner_name else _create_local_runner(local_worker_count)
    with _bind_grpc_to_loopback(), beam.Pipeline(runner, options) as pipeline:
        is_remote = isinstance(pipeline.runner, PortableRunner) or "dataflow" in runner_name.lower()
        # On a local runner, a hint would only prevent fusion, so that no shard is written until all are generated.
        build_graph(pipeline, accelerator if is_remote else None)
        if is_remote:
            pipeline.options.view_as(StandardOptions).no_wait_until_finish = True
            send_event("submitting", runner_name)
    if is_remote:
        result = pipeline.result
        job_id = str(result.job_id() if hasattr(result, "job_id") else result._job_id)  # only Dataflow's is public
        send_event("notice", f"Submitted job {job_id} to {runner_name}.")
        _wait_for_remote_job(result, job_id)


def main(parent_id: int, event_descriptor: int) -> NoReturn:
    """Run the job that is pickled on stdin, write events to the file `event_descriptor`, and exit."""
    _exit_with_parent(parent_id)
    from pipeline.transforms import WorkerError, build_graph  # imported late: option parsing needs only Beam

    exit_lock = threading.Lock()

    def send_event(event: Event, message: str) -> None:
        if event == "submitting":  # with remote workers, an exception in a thread does not mean that one died
            threading.excepthook = threading.__excepthook__
        os.write(event_descriptor, json.dumps([event, message]).encode() + b"\n")

    def exit_immediately(error: BaseException | None = None, event: Event = "crash", message: str = "") -> NoReturn:
        """Exit without joining Beam's threads, which would wait for dead workers."""
        exit_lock.acquire()  # only the first call counts; terminating the workers makes their monitors call too
        with suppress(OSError):
            if error:
                send_event(event, message)
                traceback.print_exception(error)
            sys.stdout.flush()
        terminate_descendants(os.getpid())
        os._exit(1 if error else 0)

    threading.excepthook = lambda arguments: exit_immediately(arguments.exc_value, "worker_died")
    job, shard_specs = pickle.load(sys.stdin.buffer)
    worker_count = min(job.worker_count, len(shard_specs))
    try:
        run_graph(partial(build_graph, job, shard_specs), worker_count, job.beam_arguments, send_event)
    except Exception as error:
        if message := str(error) if isinstance(error, UserError) else WorkerError.decode(error):
            exit_immediately(error, "user_error", message)
        last_line = (str(error).strip() or repr(error)).splitlines()[-1]
        exit_immediately(error, "crash", last_line[:_MAX_CRASH_MESSAGE_LENGTH])
    exit_immediately()
