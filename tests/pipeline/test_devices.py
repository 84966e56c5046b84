import subprocess
import sys

import pytest
import torch

from handwriting.datasets.loading import load_labeled_lines
from handwriting.datasets.manifest import read_verified_manifest
from handwriting.style.sampler import PenStyleSampler
from handwriting.types import LineRequest
from handwriting.utils.errors import UserError
from models.batching import AdaptiveBatcher
from models.checkpoint import get_bundled_checkpoint
from models.config import ReadBackConfig
from models.device import choose_device
from models.inference.loading import load_line_generator
from models.registry import load_metadata
from ocr_eval.arms import Arm
from ocr_eval.config import ArmTrainingConfig
from ocr_eval.metrics import compute_cer
from ocr_eval.parallel import train_arms
from tests.pipeline.utils import DigitRejectingGenerator, prepare_from_arguments, write_corpus
from tests.torch_utils import DEVICES, NEEDS_GPU
from tests.utils import SENTENCES, generate_in_process, generate_run, run_module, write_labeled_dataset

WORKER_CODE = """
import torch
torch.cuda.is_available, torch.cuda.device_count = lambda: True, lambda: 2
from models.device import choose_worker_device
print(choose_worker_device("auto"), choose_worker_device("cuda"), flush=True)
input()
"""


@pytest.mark.integration
def test_worker_device_assigns_lowest_free_gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("INKMILL_CACHE", str(tmp_path))
    workers = []

    def start_worker():
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        workers.append(subprocess.Popen([sys.executable, "-c", WORKER_CODE], text=True, **pipes))
        return set(workers[-1].stdout.readline().split())

    try:
        assert [start_worker(), start_worker()] == [{"cuda:0"}, {"cuda:1"}]
        workers[1].kill()
        workers[1].wait()
        assert start_worker() == {"cuda:1"}
    finally:
        for worker in workers:
            worker.kill()


@pytest.mark.parametrize("device", DEVICES)
def test_generator_shrinks_batch_on_out_of_memory_without_losing_lines(device, monkeypatch):
    generator = load_line_generator(
        "constant", get_bundled_checkpoint("constant"), ReadBackConfig(), torch.device(device)
    )
    generate, batch_sizes = generator.model.generate, []

    def generate_with_oom(requests, steps):
        batch_sizes.append(len(requests))
        if len(requests) > 5 and device == "cuda":
            torch.empty(1 << 42, device=device)
        if len(requests) > 5:
            raise torch.OutOfMemoryError
        return generate(requests, steps)

    monkeypatch.setattr(generator.model, "generate", generate_with_oom)
    style_sampler = PenStyleSampler(lambda _: "một ngày", seed=0)
    result = generator.generate(
        [LineRequest(text, seed, style_sampler.sample_reference(seed)) for seed, text in enumerate(SENTENCES)]
    )
    assert [line.text for line in result.lines] == SENTENCES
    assert batch_sizes[:3] == [18, 9, 4]
    assert max(batch_sizes[2:]) == 4


def test_batcher_raises_user_error_if_one_item_does_not_fit():
    def raise_oom(_):
        raise torch.OutOfMemoryError

    with pytest.raises(UserError, match="fewer --workers"):
        AdaptiveBatcher(8).map(raise_oom, range(20))


@NEEDS_GPU
@pytest.mark.integration
def test_run_on_cuda_meets_every_quota(tmp_path):
    generate_run(tmp_path, "--count", 400, "--workers", 2, "--device", "cuda")
    assert read_verified_manifest(tmp_path).generators == {"constant": 20, "emuru": 20, "pen": 360}


@NEEDS_GPU
@pytest.mark.integration
@pytest.mark.parametrize("name", ["reader", "gauge", "emuru-vae", "emuru", "constant"])
def test_train_on_cuda_continues_from_bundled_weights(name, tmp_path):
    result = run_module("models.train", name, "--init", "bundled", "--steps", 4, "--device", "cuda", "--out", tmp_path)
    assert result.returncode == 0, result.stderr
    assert (
        load_metadata(tmp_path, name).training.steps
        == load_metadata(get_bundled_checkpoint(name), name).training.steps + 4
    )


@NEEDS_GPU
@pytest.mark.integration
def test_train_arms_on_cuda_reaches_low_cer(tmp_path):
    train, test = (write_labeled_dataset(tmp_path / str(seed), 40, seed, texts=["ba", "hổ"]) for seed in (0, 100))
    config, lines = ArmTrainingConfig(reader="small", steps=300), load_labeled_lines(test)
    [directory] = train_arms([Arm(load_labeled_lines(train))], config, tmp_path, "cuda")
    assert compute_cer([line.text for line in lines], directory.predict(lines, "cuda").texts) < 25


def mock_gpu(monkeypatch, capability):
    """Simulate one GPU with the compute `capability` or, if that is None, with an outdated driver."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(capability))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_86", "sm_100", "compute_120"])


@pytest.mark.parametrize("capability", [(8, 9), (13, 0)])
def test_choose_device_selects_supported_gpu(monkeypatch, capability):
    mock_gpu(monkeypatch, capability)
    assert choose_device("auto").type == "cuda"


@pytest.mark.parametrize(("capability", "cause"), [((6, 1), "no kernels"), ((7, 0), "no kernels"), (None, "driver")])
def test_choose_device_names_cause_for_unsupported_gpu(monkeypatch, caplog, capability, cause):
    mock_gpu(monkeypatch, capability)
    assert choose_device("auto").type == "cpu"
    assert cause in caplog.text
    with pytest.raises(UserError, match=cause):
        choose_device("cuda")


def test_run_logs_cpu_fallback_of_workers(tmp_path, monkeypatch, log):
    mock_gpu(monkeypatch, (6, 1))
    monkeypatch.setattr("pipeline.transforms.build_generator", lambda *_: DigitRejectingGenerator())
    generate_in_process(tmp_path / "out", "--count", 2, "--text", write_corpus(tmp_path, "ba"), generator="emuru")
    assert "2 of 2 shards were generated on the CPU, because this PyTorch has no kernels" in log.text


def test_prepare_run_requires_local_gpu_only_without_runner(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    arguments = ["--generator", "pen", "--device", "cuda"]
    assert prepare_from_arguments(*arguments, "--runner", "DataflowRunner").job.device == "cuda"
    with pytest.raises(UserError, match="--device cuda"):
        prepare_from_arguments(*arguments)
