"""Device selection and device-specific acceleration: bfloat16, CUDA graphs and torch.compile."""

import logging
import re
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, wraps

import torch
from filelock import BaseFileLock, FileLock, Timeout
from torch import Tensor

from handwriting.utils.cache import get_cache_directory
from handwriting.utils.cli import DEVICES
from handwriting.utils.errors import UserError

logger = logging.getLogger(__name__)

_IS_COMPILATION_ENABLED = ContextVar("is_compilation_enabled", default=False)


def _has_kernels(capability: tuple[int, int], architectures: list[str]) -> bool:
    # A binary (sm_86) runs on later GPUs of its major version, and PTX (compute_86) on any later GPU.
    builds = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(architectures))
    return not builds or any(  # a ROCm build lists none
        (int(major), int(minor)) <= capability and (code_type == "compute" or int(major) == capability[0])
        for code_type, major, minor in builds
    )


def find_gpu_error() -> str | None:
    """Return why PyTorch cannot use this machine's GPUs, or None if it can or there are none."""
    if not torch.cuda.is_available():
        # The count comes from NVML, which works even if the driver is too old for this CUDA version.
        return f"the GPU driver cannot run CUDA {torch.version.cuda}" if torch.cuda.device_count() else None
    with suppress(RuntimeError, AssertionError):  # the first real use of CUDA reports initialization errors
        for index in range(torch.cuda.device_count()):
            major, minor = torch.cuda.get_device_capability(index)
            if not _has_kernels((major, minor), torch.cuda.get_arch_list()):
                return f"this PyTorch has no kernels for GPU {index} (compute capability {major}.{minor})"
    return None


def choose_device(name: str) -> torch.device:
    """Return the device for `name`: "cpu", "cuda", or "auto", which falls back to the CPU."""
    if name not in DEVICES:
        raise UserError(f"device '{name}': expected one of {', '.join(DEVICES)}; CUDA_VISIBLE_DEVICES selects a GPU")
    if name == "cpu":
        return torch.device("cpu")
    if (error := find_gpu_error()) or not torch.cuda.is_available():
        hint = "install a CUDA build of PyTorch that matches the GPU and its driver"
        if name == "cuda":
            raise UserError(f"--device cuda: {error or 'PyTorch detects no GPU'}; use --device cpu, or {hint}")
        if error:
            logger.warning("Using the CPU, because %s. To use the GPU, %s.", error, hint)
        return torch.device("cpu")
    # cuDNN attention builds an execution plan for each new shape, and batch shapes seldom repeat.
    torch.backends.cuda.enable_cudnn_sdp(enabled=False)
    return torch.device("cuda")


@cache
def _acquire_worker_index() -> tuple[int, BaseFileLock]:
    """Return the lowest index that no other process on this machine holds, and its lock, held until exit."""
    index = 0
    while True:
        lock = FileLock(get_cache_directory() / f"worker-{socket.gethostname()}-{index}.lock", thread_local=False)
        with suppress(Timeout):
            lock.acquire(blocking=False)
            return index, lock
        index += 1


def choose_worker_device(name: str) -> torch.device:
    """Return the device for `name`, assigning this machine's GPUs to its worker processes round-robin."""
    device = choose_device(name)
    if device.type == "cuda":
        return torch.device("cuda", _acquire_worker_index()[0] % torch.cuda.device_count())
    return device


def get_device(model: torch.nn.Module) -> torch.device:
    """Return the device of the parameters of `model`."""
    return next(model.parameters()).device


def has_fast_bfloat16(device: torch.device) -> bool:
    """Return whether `device` supports bfloat16 in hardware. Emulation is far slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.cpu._is_avx512_bf16_supported())


def capture_cuda_graph(function: Callable[..., Tensor], *example_inputs: Tensor) -> Callable[..., Tensor]:
    """Return a function that replays `function` as a CUDA graph. `function` must be idempotent."""
    static_inputs = [example.clone() for example in example_inputs]
    stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function(*static_inputs)  # kernels select their algorithms on first use, which cannot be captured
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        static_output = function(*static_inputs)

    def replay_graph(*arguments: Tensor) -> Tensor:
        for static_input, argument in zip(static_inputs, arguments, strict=True):
            static_input.copy_(argument)
        graph.replay()
        return static_output.clone()

    return replay_graph


@contextmanager
def enable_compilation(*, is_enabled: bool) -> Iterator[None]:
    """Compile the functions decorated with `compile_in_training` within this context, if `is_enabled`."""
    token = _IS_COMPILATION_ENABLED.set(is_enabled)
    previous_benchmark = torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = previous_benchmark or is_enabled  # fixed shapes also amortize cuDNN's autotuning
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = previous_benchmark
        _IS_COMPILATION_ENABLED.reset(token)


def compile_in_training[**Parameters, Result](function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Decorate a function whose tensor shapes are the same at every training step. Inference is never compiled."""
    get_compiled = cache(lambda: torch.compile(function, dynamic=False))

    @wraps(function)
    def wrapper(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        is_compiled = not torch.compiler.is_compiling() and _IS_COMPILATION_ENABLED.get()
        return (get_compiled() if is_compiled else function)(*arguments, **keywords)

    return wrapper
