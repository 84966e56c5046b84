"""Fixtures that several packages share. Those that need torch import it themselves."""

import os

os.environ["OMP_NUM_THREADS"] = "1"  # before torch is imported; more threads only slow down models this small

import pytest

from handwriting.pen.config import PenConfig
from handwriting.pen.generator import Pen
from handwriting.utils.cli import configure_logging
from tests.utils import generate_run, write_labeled_dataset

configure_logging()  # as every command does, so that captured output does not depend on the order of tests


@pytest.fixture(scope="session", autouse=True)
def _isolate_cache(tmp_path_factory):
    os.environ["INKMILL_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def pen():
    return Pen(PenConfig())


@pytest.fixture(scope="session")
def real_directory(tmp_path_factory):
    """The directory of a labeled dataset with 20 lines by 5 writers."""
    return write_labeled_dataset(tmp_path_factory.mktemp("real"))


@pytest.fixture(scope="session")
def default_run(tmp_path_factory):
    """The directory and the completed process of a run with all three generators. Tests must not modify it."""
    directory = tmp_path_factory.mktemp("default") / "v1.0"
    return directory, generate_run(directory, "--count", 100, "--workers", 2)


@pytest.fixture(scope="session")
def original_emuru(tmp_path_factory):
    """An Emuru checkpoint in the original authors' format."""
    from tests.models.formula import write_original_emuru

    return write_original_emuru(tmp_path_factory.mktemp("authors"))


@pytest.fixture(scope="session")
def original_constant(tmp_path_factory):
    """A CONSTANT checkpoint in the original authors' format, with a VAE of matching shape beside it."""
    import torch

    from models.constant.config import ConstantConfig
    from models.vae.model import Vae
    from tests.models.formula import build_original_constant_components

    directory = tmp_path_factory.mktemp("ViHTGen")
    torch.save(build_original_constant_components(), directory / "ckpt.pth")
    Vae.from_config(ConstantConfig().vae).network.half().save_pretrained(directory / "vae")
    return directory / "ckpt.pth"
