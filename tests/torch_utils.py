"""Test utilities that import torch."""

import pytest
import torch

from models.training.generator_setup import build_initial_model
from models.training.task import TaskConfig
from tests.utils import build_recipe

NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=NEEDS_GPU)]


def build_task_config(preset="compact", **overrides):
    """Return the configuration of a small training task on the Vietnamese recipe."""
    recipe = build_recipe()
    return TaskConfig(preset, [recipe.text], recipe.pen, recipe.augment, **{"synthetic_line_count": 24} | overrides)


def build_segment_model(name):
    """Return an untrained compact generator with a writer encoder."""
    torch.manual_seed(0)
    return build_initial_model(name, build_task_config()).eval()
