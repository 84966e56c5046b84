"""The trainer, optimizer and batch dataset, on toy models and examples."""

from functools import partial
from itertools import count, islice, repeat
from operator import itemgetter

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from handwriting.datasets.mixing import mix_lines
from handwriting.utils.config import BaseConfig
from handwriting.utils.errors import UserError
from handwriting.utils.rng import create_rng
from models.base import Model
from models.checkpoint import RESUME_FILE
from models.optimization import OptimizationConfig, TrainingLimits
from models.training.dataset import SeededBatchDataset, count_skipped_examples, iterate_device_batches
from models.training.optimizer import ExponentialMovingAverage, MuonAdamW
from models.training.trainer import Trainer, create_accelerator


class ToyModel(Model[BaseConfig]):
    """Muon updates its kernel, which is channels-last, and AdamW its bias."""

    def __init__(self):
        super().__init__(BaseConfig())
        torch.manual_seed(0)
        self.convolution = torch.nn.Conv2d(12, 48, 2).to(memory_format=torch.channels_last)

    def compute_losses(self, images):
        return {"square": self.convolution(images).square().mean()}


def iterate_random_images(first_batch_index):
    return iterate_device_batches(lambda _: torch.randn(2, 12, 2, 2), np.random.default_rng, first_batch_index)


def build_trainer(model, step_count, state_directory=None, **overrides):
    config, limits = OptimizationConfig(2, 0.1, **overrides), TrainingLimits(steps=step_count)
    return Trainer(model, config, limits, create_accelerator(torch.device("cpu")), state_directory=state_directory)


def build_dataset(sample_examples, batch_size, **options):
    create_block_rng = partial(create_rng, 0, "training")
    return SeededBatchDataset(
        sample_examples=sample_examples, create_block_rng=create_block_rng, batch_size=batch_size, **options
    )


def test_fit_reports_at_step_multiples_and_at_the_end():
    reports = []
    build_trainer(ToyModel(), 5).fit(iterate_random_images, reports.append, report_seconds=1000, report_steps=2)
    assert [(report.step, report.is_finished) for report in reports] == [(2, False), (4, False), (5, True)]


def test_fit_stops_at_the_time_limit():
    reports, accelerator = [], create_accelerator(torch.device("cpu"))
    trainer = Trainer(ToyModel(), OptimizationConfig(2, 0.1), TrainingLimits(minutes=0.001), accelerator)
    trainer.fit(iterate_random_images, reports.append, report_seconds=1000)
    assert [report.minutes >= 0.001 for report in reports] == [True]


@pytest.mark.parametrize("use_muon", [True, False])
def test_fit_resumes_to_the_same_weights_and_averages(tmp_path, use_muon):
    def train_model(callback):
        model = ToyModel()
        trainer = build_trainer(model, 6, tmp_path, use_muon=use_muon, accumulation=3, ema_decay=0.9)
        trainer.fit(iterate_random_images, partial(callback, trainer), report_seconds=1000, report_steps=2)
        return [*model.parameters(), *trainer.moving_average.averages]

    def interrupt(trainer, _):
        trainer.save_state()
        raise KeyboardInterrupt

    expected, steps = train_model(lambda *_: None), []
    with pytest.raises(KeyboardInterrupt):
        train_model(interrupt)
    actual = train_model(lambda _, progress: steps.append(progress.step))
    assert steps == [4, 6]
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert not (tmp_path / RESUME_FILE).exists()


@pytest.mark.parametrize("message", ["another version", "corrupt"])
def test_fit_explains_a_state_file_that_cannot_be_resumed(tmp_path, message):
    save_file({"optimiser.muon.0": torch.zeros(1)}, tmp_path / RESUME_FILE, {"run": "", "position": "[1, 0.1]"})
    if message == "corrupt":
        (tmp_path / RESUME_FILE).write_bytes(b"truncated")
    with pytest.raises(UserError, match=f"{message}.*--init"):
        build_trainer(ToyModel(), 2, tmp_path).fit(iterate_random_images, print, report_seconds=0)


def test_fit_reports_divergence_before_the_callback():
    batches = [torch.ones(1, 12, 2, 2) * value for value in (1, 1, torch.nan)]
    with pytest.raises(UserError, match="diverged at step 2"):
        build_trainer(ToyModel(), 3).fit(
            lambda _: iter(batches), lambda _: pytest.fail("reported"), report_seconds=1000
        )


def test_optimizer_without_muon_equals_adamw():
    actual, expected = ToyModel(), ToyModel()
    optimizers = {
        actual: MuonAdamW(actual, OptimizationConfig(2, 0.1, use_muon=False, weight_decay=0.03)),
        expected: torch.optim.AdamW(expected.parameters(), 0.1, weight_decay=0.03),
    }
    for images in islice(iterate_random_images(0), 3):
        for model, optimizer in optimizers.items():
            optimizer.zero_grad()
            model.compute_losses(images)["square"].backward()
            optimizer.step()
    torch.testing.assert_close(actual.state_dict(), expected.state_dict())


def test_moving_average_is_swapped_in_temporarily():
    weight = torch.nn.Parameter(torch.zeros(()))
    average = ExponentialMovingAverage([weight], decay=0.9)
    for step in range(200):
        weight.data.fill_(step % 2)
        average.update(step)
    with average.swap_parameters():
        assert weight.item() == pytest.approx(1 / 1.9, abs=1e-3)
    assert weight.item() == 1


@pytest.mark.parametrize("seed", range(5))
def test_dataset_separates_examples_of_one_group(seed):
    rng = np.random.default_rng(seed)
    words = [(writer, int(rng.integers(100))) for writer in range(64) for _ in range(4)]
    dataset = build_dataset(lambda _: iter(words), 32, get_size=itemgetter(1), get_group=itemgetter(0))
    batches = list(islice(dataset.iterate(0), 8))
    assert sorted(word for batch in batches for word in batch) == sorted(words)
    assert sum(len({writer for writer, _ in batch}) for batch in batches) >= 0.95 * len(words)


def test_dataset_resumes_a_sequential_stream_with_the_same_seeds():
    def list_batches(first_batch_index):
        stream = count(count_skipped_examples(first_batch_index, batch_size=3))
        batches = build_dataset(lambda _: stream, 3, get_size=int).iterate(first_batch_index)
        return [(batch, torch.initial_seed()) for batch in islice(batches, 20 - first_batch_index)]

    assert list_batches(11) == list_batches(0)[11:]


@pytest.mark.integration
def test_dataset_batches_do_not_depend_on_the_worker_count():
    dataset = build_dataset(lambda rng: iter(rng.random, None), 3, get_size=round, collate=torch.tensor)
    expected, actual = (list(islice(dataset.iterate(5, worker_count=workers), 20)) for workers in (0, 2))
    torch.testing.assert_close(actual, expected)


def test_mix_follows_the_synthetic_fraction_schedule():
    is_synthetic = list(islice(mix_lines(repeat(0), repeat(1), (0.9, 0.1), 4000, np.random.default_rng(0)), 4000))
    assert np.mean(is_synthetic[:500]) == pytest.approx(0.85, abs=0.05)
    assert np.mean(is_synthetic[-500:]) == pytest.approx(0.15, abs=0.05)
