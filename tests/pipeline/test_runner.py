"""The runners and the subprocess that hosts them, against a fake job server and a local Dask scheduler."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import override

import grpc
import psutil
import pytest
from apache_beam.portability.api import beam_job_api_pb2 as job_api
from apache_beam.portability.api import beam_job_api_pb2_grpc as job_grpc
from distributed import Client, LocalCluster

from handwriting.utils.errors import UserError
from pipeline import runner, supervisor
from pipeline.job import JobSpec
from pipeline.sharding import plan_shards
from pipeline.supervisor import BeamSubprocess, WorkerDiedError
from pipeline.transforms import build_graph
from tests.utils import build_recipe

pytestmark = pytest.mark.integration

JOB = JobSpec(build_recipe("count=100"))
BUILD_GRAPH = partial(build_graph, JOB, plan_shards(JOB.recipe))


class JobService(job_grpc.JobServiceServicer):
    """A job server whose streams fail at once. GetState answers with the next of `states`, a state or a gRPC error."""

    def __init__(self, states):
        self.states, self.submitted, self.canceled = iter(states), [], []

    @override
    def DescribePipelineOptions(self, request, context):
        return job_api.DescribePipelineOptionsResponse()

    @override
    def Prepare(self, request, context):
        self.options, self.pipeline = request.pipeline_options, request.pipeline
        return job_api.PrepareJobResponse(preparation_id="prepared")

    @override
    def Run(self, request, context):
        self.submitted.append(f"job{len(self.submitted)}")
        return job_api.RunJobResponse(job_id=self.submitted[-1])

    @override
    def Cancel(self, request, context):
        self.canceled.append(request.job_id)
        return job_api.CancelJobResponse()

    @override
    def GetState(self, request, context):
        if isinstance(state := next(self.states), grpc.StatusCode):
            context.abort(state, "no answer")
        return job_api.JobStateEvent(state=state)

    @override
    def GetStateStream(self, request, context):
        yield job_api.JobStateEvent(state=job_api.JobState.RUNNING)
        context.abort(grpc.StatusCode.UNAVAILABLE, "connection reset")

    @override
    def GetMessageStream(self, request, context):
        yield job_api.JobMessagesResponse()
        context.abort(grpc.StatusCode.UNAVAILABLE, "connection reset")


@pytest.fixture
def start_job_service():
    server = grpc.server(ThreadPoolExecutor(4))

    def start_service(states):
        job_grpc.add_JobServiceServicer_to_server(service := JobService(states), server)
        endpoint = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        options = ["--runner=PortableRunner", f"--job_endpoint={endpoint}", "--sdk_location=container"]
        return service, [*options, "--environment_type=DOCKER", "--environment_config=IMAGE"]

    yield start_service
    server.stop(0)


def test_run_graph_monitors_one_job_through_dropped_connections(start_job_service, monkeypatch):
    monkeypatch.setattr(runner, "_POLL_SECONDS", 0)
    service, options = start_job_service([job_api.JobState.RUNNING, grpc.StatusCode.UNAVAILABLE, job_api.JobState.DONE])
    events = []
    runner.run_graph(BUILD_GRAPH, 1, options, lambda *event: events.append(event))
    assert (service.submitted, service.canceled, list(service.states)) == (["job0"], [], [])
    assert events[-1] == ("notice", "Submitted job job0 to PortableRunner.")
    assert service.options["beam:option:sdk_worker_parallelism:v1"] == "0"


def test_run_graph_applies_accelerator_hint_only_to_neural_generators(start_job_service):
    service, options = start_job_service([job_api.JobState.DONE])
    runner.run_graph(BUILD_GRAPH, 1, [*options, "--resource_hint=accelerator=type:nvidia-l4;count:1"], lambda *_: None)
    components = service.pipeline.components
    hints = {
        transform.unique_name: list(components.environments[transform.environment_id].resource_hints.values())
        for transform in components.transforms.values()
        if transform.environment_id
    }
    assert {name: values for name, values in hints.items() if values} == {
        name: [b"type:nvidia-l4;count:1"] for name in ("GenerateEmuru", "GenerateConstant")
    }
    assert any(name.startswith("BreakFusion") for name in hints)


def test_run_graph_drops_accelerator_hint_on_local_runner():
    accelerators = []
    options = ["--resource_hint=accelerator=type:nvidia-l4"]
    runner.run_graph(lambda _, accelerator: accelerators.append(accelerator), 1, options, lambda *_: None)
    assert accelerators == [None]


def test_beam_subprocess_cancels_job_that_it_cannot_monitor(start_job_service, log):
    service, options = start_job_service([grpc.StatusCode.PERMISSION_DENIED])
    with closing(BeamSubprocess()) as process, pytest.raises(UserError, match=r"job job0: .* cancel") as error:
        process.run_job(replace(JOB, beam_arguments=options), plan_shards(JOB.recipe))
    assert not isinstance(error.value, WorkerDiedError)
    assert service.submitted == service.canceled == ["job0"]
    assert "Submitted job job0" in log.text


def test_beam_subprocess_close_terminates_job_server(monkeypatch):
    code = "import subprocess; server = subprocess.Popen(['sleep', '60']); print(server.pid, flush=True); server.wait()"
    monkeypatch.setattr(supervisor, "_SUBPROCESS_CODE", code)
    with closing(BeamSubprocess()) as process:
        server = psutil.Process(int(process._process.stdout.readline()))
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in psutil.wait_procs([server], timeout=1)[1])


def test_report_missing_dask_workers_names_scheduler():
    notices, stop_event = [], threading.Event()
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=0, **options) as cluster, Client(cluster) as client:
        runner._report_missing_dask_workers(
            client, lambda _, text: (notices.append(text), stop_event.set()), stop_event
        )
        assert notices == [f"Waiting for Dask workers. Start one: dask worker {cluster.scheduler_address}"]
