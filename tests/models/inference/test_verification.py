"""The beam search, and the verification of words with the bundled recognizer."""

from functools import cache

import numpy as np
import pytest
import torch

from handwriting.pen.generator import Pen
from models.checkpoint import get_bundled_checkpoint
from models.config import ReadBackConfig
from models.inference.paper_lines import verify_words
from models.inference.verification import Verifier, search_transcriptions
from models.recognizer.ctc import CtcRecognizer
from tests.utils import LEGIBLE_PEN

PEN = Pen(LEGIBLE_PEN)


@cache
def render_word(text, seed):
    return PEN.render_on_canvas(text, PEN.sample_style(seed), np.random.default_rng(seed)).ink_mask


@pytest.fixture(scope="module")
def get_reasons():
    verifier = Verifier(CtcRecognizer.load(get_bundled_checkpoint("reader")), ReadBackConfig().confidence)
    return lambda ink_masks, labels: [
        result.rejection_reason for result in verify_words(verifier, ink_masks, labels, is_normalized=True)
    ]


@pytest.mark.parametrize("seed", range(5))
def test_search_transcriptions_gives_the_ctc_probability(seed):
    probabilities = np.random.default_rng(seed).dirichlet([3, 3], 9)  # one symbol, so that no beam is pruned
    for symbols, probability in search_transcriptions(probabilities).items():
        arguments = torch.tensor(symbols, dtype=torch.long), torch.tensor(9), torch.tensor(len(symbols))
        loss = torch.nn.functional.ctc_loss(torch.from_numpy(probabilities).log(), *arguments, reduction="sum")
        assert probability == pytest.approx(float(torch.exp(-loss)))


def test_verify_words_accepts_most_correct_labels(get_reasons):
    ink_masks = [render_word("trường", seed) for seed in range(20)]
    assert get_reasons(ink_masks, ["trường"] * 20).count(None) >= 14


@pytest.mark.parametrize("wrong_label", ["trưởng", "trương", "trườn", "tường", "Trường", "trường học"])
def test_verify_words_rejects_near_misses(get_reasons, wrong_label):
    ink_masks = [render_word("trường", seed) for seed in range(20)]
    assert None not in get_reasons(ink_masks, [wrong_label] * 20)


def test_verify_words_reports_rejection_reason(get_reasons):
    ink_mask = render_word("hôm", 0)
    reasons = get_reasons(
        [None, ink_mask * 0, ink_mask[:, : ink_mask.max(axis=0).argmax() + 1], ink_mask, ink_mask],
        ["hôm"] * 3 + ["hồm", "tôm"],
    )
    assert reasons == ["unfinished", "blank", "clipped", "wrong accent", "wrong letter"]


def test_verify_words_rejects_doubled_accent(get_reasons):
    ink_masks = [render_word("má", seed).copy() for seed in range(6)]
    assert not any(get_reasons(ink_masks, ["má"] * 6))
    for ink_mask in ink_masks:
        ink_mask[2:32, 1:-14] |= ink_mask[2:32, 15:].copy()
    reasons = get_reasons(ink_masks, ["má"] * 6)
    assert all(reasons)
    assert reasons.count("stray mark") >= 4


def test_verify_words_treats_quote_variants_as_equal(get_reasons):
    ink_masks = [render_word('"ba"', seed) for seed in range(10)]
    assert get_reasons(ink_masks, ["“ba”"] * 10).count(None) >= 6
    assert None not in get_reasons(ink_masks, ["“ba"] * 10)
