import io
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import linalg

from handwriting.datasets.labeled_line import LabeledLine
from handwriting.datasets.synthetic import list_synthetic_sets
from handwriting.utils.errors import UserError
from models.checkpoint import get_bundled_checkpoint
from ocr_eval.image_quality.backbones import (
    Backbone,
    binarize,
    extract_column_features,
    extract_square_features,
    load_inception,
)
from ocr_eval.image_quality.metrics import (
    PUBLISHED_RECOGNIZER,
    CerScorer,
    FidScorer,
    HwdScorer,
    WriterAccuracyScorer,
    compute_frechet_distance,
    compute_kernel_distance,
)
from ocr_eval.quality import quality
from tests.utils import SENTENCES, generate_in_process

CPU = torch.device("cpu")
GENERATORS = {"pen", "emuru", "constant"}
# The features are the mean of each color channel in each 32-pixel column, so expected values are easy to derive.
POOLING = Backbone("pooling", is_published=False, network=torch.nn.AvgPool2d(32), device=CPU)


def create_gray_image(intensity, width=64):
    return Image.new("RGB", (width, 64), (intensity,) * 3)


def create_line(image, writer):
    image.save(buffer := io.BytesIO(), "PNG")
    return LabeledLine("line.png", "line.png", "label", writer, buffer.getvalue())


def swap_writers(lines):
    return [replace(line, writer={"a": "b", "b": "a"}[line.writer]) for line in lines]


@pytest.fixture(scope="module")
def feature_sets():
    rng = np.random.default_rng(0)
    return rng.normal(size=(60, 8)), rng.normal(0.5, 2, (60, 8)) @ rng.normal(size=(8, 8))


@pytest.fixture(scope="module")
def mixed_run(tmp_path_factory):
    """A run with 2 lines of each neural generator and 4 of the pen."""
    fractions = ["generators.emuru.share=0.25", "generators.constant.share=0.25", "generators.pen.share=0.5"]
    arguments = ["--count", 8, "--set", "shards.count=1", "text.max_length=20", *fractions]
    return generate_in_process(tmp_path_factory.mktemp("mixed"), *arguments, generator=None)


def test_compute_frechet_distance_matches_definition(feature_sets):
    first, second = feature_sets
    first_covariance, second_covariance = np.cov(first.T), np.cov(second.T)
    root = linalg.sqrtm(first_covariance @ second_covariance).real
    expected = np.square(first.mean(0) - second.mean(0)).sum() + np.trace(
        first_covariance + second_covariance - 2 * root
    )
    assert compute_frechet_distance(first, second) == pytest.approx(expected)


def test_compute_frechet_distance_is_stable_with_fewer_images_than_features(feature_sets):
    features = feature_sets[0][:5]
    assert compute_frechet_distance(features, features) == pytest.approx(0, abs=1e-9)


def test_compute_kernel_distance_matches_definition(feature_sets):
    def compute_kernel_mean(left, right):
        kernel = (left @ right.T / 8 + 1) ** 3
        return kernel[~np.eye(len(left), dtype=bool)].mean() if left is right else kernel.mean()

    first, second = feature_sets
    within_sets = compute_kernel_mean(first, first) + compute_kernel_mean(second, second)
    assert compute_kernel_distance(first, second) == pytest.approx(within_sets - 2 * compute_kernel_mean(first, second))


def test_extract_column_features_returns_row_per_32_scaled_pixels():
    assert extract_column_features(POOLING, create_gray_image(51, 200)) == pytest.approx(np.full((3, 3), 0.2), 1e-4)


def test_extract_column_features_pads_narrow_image_with_white():
    assert extract_column_features(POOLING, create_gray_image(51, 32)) == pytest.approx(np.full((1, 3), 0.6), 1e-4)


def test_extract_square_features_pads_narrow_image_with_black():
    assert extract_square_features(POOLING, [create_gray_image(51, 32)]).ravel() == pytest.approx([0.1] * 3, 1e-4)


def test_binarize_thresholds_brightest_channel():
    image = Image.fromarray(np.array([[(250, 0, 0), (90, 90, 90)]], np.uint8))
    assert np.asarray(binarize(image))[0, :, 0].tolist() == [255, 0]


def test_load_inception_rejects_incompatible_weights(tmp_path):
    torch.save({"weight": torch.zeros(1)}, tmp_path / "other.pth")
    with pytest.raises(UserError, match=r"other\.pth: incompatible weights"):
        load_inception(tmp_path / "other.pth", CPU)


def test_scorers_use_published_names_only_with_published_backbones():
    lines = [create_line(create_gray_image(intensity), "a") for intensity in (200, 220, 240)]

    def list_score_names(*, is_published):
        column_backbone = replace(POOLING, is_published=is_published)
        square_backbone = replace(column_backbone, network=lambda pixels: POOLING.network(pixels).flatten(1))
        recognizer_name = PUBLISHED_RECOGNIZER if is_published else "custom"
        scorers = [
            FidScorer(square_backbone, lines),
            HwdScorer(column_backbone, lines),
            CerScorer(recognizer_name, lambda batch: [line.text for line in batch], lines),
        ]
        scores = [score for scorer in scorers for score in scorer.compute_scores(lines)]
        assert {score.backbone for score in scores} == {"pooling", recognizer_name}
        return {score.name for score in scores}

    published_names = list_score_names(is_published=True) - list_score_names(is_published=False)
    assert published_names == {"FID", "KID x 1000", "BFID", "HWD", "delta-CER"}


def test_hwd_scorer_compares_each_line_with_its_own_writer():
    scorer = HwdScorer(POOLING, [create_line(create_gray_image(180), "a"), create_line(create_gray_image(240), "b")])
    generated = [create_line(create_gray_image(190), "a"), create_line(create_gray_image(230), "b")]
    for lines, intensity_difference in ((generated, 10), (swap_writers(generated), 50)):
        pooled, by_writer = scorer.compute_scores(lines)
        assert pooled.value == pytest.approx(0, abs=1e-4)
        assert by_writer.value == pytest.approx(np.sqrt(3) * intensity_difference / 255, abs=1e-4)


def test_writer_accuracy_scorer_identifies_writers_of_unseen_texts(pen):
    def render_lines(texts):
        return [
            create_line(Image.fromarray(255 - pen.render_line(text, seed).ink_mask), writer)
            for seed, writer in enumerate("ab")
            for text in texts
        ]

    scorer, generated = WriterAccuracyScorer(render_lines(SENTENCES[:3])), render_lines(SENTENCES[3:])
    assert [scorer.compute_scores(lines)[0].value for lines in (generated, swap_writers(generated))] == [1, 0]


@pytest.mark.integration
def test_list_synthetic_sets_returns_equal_sets_per_generator(mixed_run):
    _, *synthetic_sets = list_synthetic_sets(mixed_run, "run", 1000, by_generator=True)
    assert {synthetic.generator: len(list(synthetic)) for synthetic in synthetic_sets} == dict.fromkeys(GENERATORS, 2)


@pytest.mark.integration
def test_quality_scores_each_generator(mixed_run, real_directory, tmp_path, capsys):
    arguments = ["--shards", mixed_run, "--real", real_directory, "--scores", "cer", "--lines", 4, "--out", tmp_path]
    quality([*map(str, arguments), "--reader", str(get_bundled_checkpoint("reader"))])
    scores = json.loads((tmp_path / "quality.json").read_bytes())
    assert set(scores) == GENERATORS
    assert all(set(score) == {"name", "backbone", "value", "lines"} for score in scores["pen"])
    assert {score["name"]: score["value"] for score in scores["constant"]}["CER"] < 0.25
    assert "| CER gap" in capsys.readouterr().out
