import numpy as np
import pytest

from benchmarks import contributions
from benchmarks.common import BenchmarkContext
from handwriting.datasets.synthetic import open_shards
from handwriting.utils.errors import UserError
from tests.utils import generate_in_process


def test_contributions_part_alone_trains_only_bundled_synthetic_arms(tmp_path, monkeypatch):
    synthetic_set, _ = open_shards(generate_in_process(tmp_path / "run", "--count", 2), "pen")
    generated_variants, trained_arms = [], []

    def generate_pen_dataset(_, generator, *, is_fine_tuned):
        generated_variants.append((generator, is_fine_tuned))
        return synthetic_set

    monkeypatch.setattr(contributions, "_NEURAL_GENERATORS", ("pen",))  # the only generator in synthetic_set
    monkeypatch.setattr(contributions, "_generate_mixed_dataset", generate_pen_dataset)
    monkeypatch.setattr(BenchmarkContext, "load_training_lines", lambda *_: ["real line"])
    monkeypatch.setattr(BenchmarkContext, "train_recognizers", lambda _, arms, __: trained_arms.extend(arms))
    monkeypatch.setattr(BenchmarkContext, "evaluate_arm", lambda *_: np.array([12.5]))
    contributions.main(["--data", str(tmp_path), "--out", str(tmp_path), "--parts", "alone"])
    assert generated_variants == [("pen", False)] * 2
    assert [arm.real for arm in trained_arms] == [(), ()]
    header = (tmp_path / "contributions.md").read_text().splitlines()[0]
    assert [cell.strip() for cell in header.strip("|").split("|")] == ["Generator", "800 lines alone", "Words rejected"]


def test_contributions_rejects_fine_tuned_as_only_part(tmp_path):
    with pytest.raises(UserError, match="also requires alone or mixed"):
        contributions.main(["--data", str(tmp_path), "--out", str(tmp_path), "--parts", "fine-tuned"])
