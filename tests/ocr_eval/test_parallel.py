import subprocess
import sys

import psutil
import pytest

from tests.utils import ROOT

PARENT_SCRIPT = """
import multiprocessing, os, sys, time, types
from concurrent.futures import ProcessPoolExecutor
from ocr_eval.parallel import _initialize_worker

sys.modules["torch"] = types.SimpleNamespace(set_num_threads=int)  # avoids the slow import
pool = ProcessPoolExecutor(1, multiprocessing.get_context("fork"), _initialize_worker, (None, 1))
print(pool.submit(os.getpid).result(), flush=True)
time.sleep(60)
"""


@pytest.mark.integration
def test_idle_worker_exits_when_parent_is_killed():
    with subprocess.Popen([sys.executable, "-c", PARENT_SCRIPT], cwd=ROOT, stdout=subprocess.PIPE) as parent:
        worker = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
        try:
            parent.communicate(timeout=10)  # the worker inherits the pipe, so it closes only when the worker exits
        except subprocess.TimeoutExpired:
            worker.kill()
            pytest.fail("the worker is still running after its parent exited")
