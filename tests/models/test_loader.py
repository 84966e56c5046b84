import io
from collections import Counter

import numpy as np
import pytest
from PIL import Image
from torch.utils.data import DataLoader

from handwriting.datasets.splits import load_split
from handwriting.utils.errors import UserError
from models.loader import MixedLines, pad_batch
from tests.utils import SENTENCES, generate_in_process, read_run_samples


def compute_checksum(image):
    return int(np.asarray(image).sum())


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return generate_in_process(tmp_path_factory.mktemp("shards"), "--count", 100, "--set", "shards.count=8")


@pytest.fixture(scope="module")
def dataset(shards, real_directory):
    return MixedLines(shards, real_directory, total=600, shares=(1, 0), transform=compute_checksum)


@pytest.fixture(scope="module")
def examples(dataset):
    return list(dataset)


@pytest.fixture
def last_shard(tmp_path):
    return generate_in_process(tmp_path, "--count", 2) / "train-000001.tar"


@pytest.mark.parametrize(
    ("world_size", "worker_count"), [(1, 0), pytest.param(2, 2, marks=pytest.mark.integration), (5, 0)]
)
def test_mixed_lines_partitions_shards_evenly_across_ranks_and_workers(shards, monkeypatch, world_size, worker_count):
    monkeypatch.setenv("WORLD_SIZE", str(world_size))
    checksums_by_rank = []
    for rank in range(world_size):
        monkeypatch.setenv("RANK", str(rank))
        dataset = MixedLines(shards, total=60, transform=compute_checksum)
        loader = DataLoader(dataset, batch_size=None, num_workers=worker_count)
        checksums_by_rank.append([checksum for checksum, _ in loader])
    shard_checksums = {compute_checksum(Image.open(io.BytesIO(sample.jpeg))) for sample in read_run_samples(shards)}
    assert {len(checksums) for checksums in checksums_by_rank} == {60 // world_size}
    assert len(set().union(*checksums_by_rank) & shard_checksums) == 60


def test_mixed_lines_follows_schedule(examples):
    real_counts_by_third = Counter(index // 200 for index, (_, text) in enumerate(examples) if text in SENTENCES)
    real_fractions = [real_counts_by_third[third] / 200 for third in range(3)]
    assert real_fractions == pytest.approx([1 / 6, 1 / 2, 5 / 6], abs=0.1)


def test_mixed_lines_holds_out_test_split(dataset, examples, real_directory):
    held_out = list(dataset.held_out())
    assert [text for _, text in held_out] == [line.text for line in load_split(real_directory, None).test]
    assert set(held_out).isdisjoint(examples)


def test_mixed_lines_charset_covers_all_labels(dataset, examples):
    assert set(dataset.charset) >= {character for _, text in examples for character in text}


def test_mixed_lines_detects_corrupt_shard_during_iteration(last_shard):
    content = bytearray(last_shard.read_bytes())
    content[2000] ^= 1
    last_shard.write_bytes(content)
    dataset = MixedLines(last_shard.parent, total=2)
    with pytest.raises(UserError, match=r"train-000001\.tar"):
        list(dataset)


def test_mixed_lines_detects_missing_shard_at_construction(last_shard):
    last_shard.unlink()
    with pytest.raises(UserError, match=r"missing.*train-000001\.tar"):
        MixedLines(last_shard.parent, total=2)


def test_pad_batch_pads_with_white(shards, real_directory):
    [(images, widths, texts)] = DataLoader(
        MixedLines(shards, real_directory, total=8), batch_size=8, collate_fn=pad_batch
    )
    assert images.shape == (len(texts), 3, 64, widths.max())
    assert widths.min() < widths.max()
    assert (images[widths.argmin(), :, :, widths.min() :] == 1).all()
