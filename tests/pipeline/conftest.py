import logging
import socket
import subprocess
import uuid

import pytest

from handwriting.utils.storage import resolve_path
from tests.utils import build_command, wait_until


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="session")
def s3():
    """An S3 server on loopback, which this process and its later subprocesses use."""
    port = find_free_port()
    environment = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
    }
    server_command = build_command("moto.server", "-H", "127.0.0.1", "-p", port)
    with subprocess.Popen(server_command, stderr=subprocess.DEVNULL) as server, pytest.MonkeyPatch.context() as patch:
        try:
            for name, value in environment.items():
                patch.setenv(name, value)
            wait_until(lambda: is_listening(port), server)
            yield
        finally:
            server.kill()


@pytest.fixture
def bucket(s3):
    """The root of a new, empty bucket."""
    root = resolve_path(f"s3://b{uuid.uuid4().hex}")
    root.fs.mkdir(root.path)
    return root


@pytest.fixture
def log(caplog):
    """`caplog`, with the pipeline's INFO records."""
    caplog.set_level(logging.INFO, "pipeline")
    return caplog
