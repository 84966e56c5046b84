"""Emuru's incremental decoder and stopping criterion."""

import numpy as np
import pytest
import torch

from handwriting.image.normalization import normalize_line
from models.batching import stack_ink
from models.checkpoint import get_bundled_checkpoint
from models.emuru.paper import BlankClassifier, BlankRunCriterion, PaperEmuru, ReferenceEncoding
from models.emuru.segment import PREFIX_WIDTH
from models.generator_model import ReferenceLine, TextRequest, encode_texts
from models.registry import load_generator_model
from tests.models.generator_utils import STYLE, build_requests
from tests.reference.emuru_decoding import decode_with_cache, decode_without_cache
from tests.torch_utils import DEVICES, build_segment_model

TEXTS = [("one", "Nguyen"), ("a much longer reference", "a"), ("two words", "25/7")]


@pytest.fixture(scope="module", params=DEVICES)
def paper_model(request, original_emuru):
    return PaperEmuru.load(original_emuru).to(request.param)


@pytest.fixture
def prefixes(paper_model):
    torch.manual_seed(0)
    return [torch.randn(length, 8).to(paper_model.vae.scale.device) for length in (5, 11, 8)]


@torch.inference_mode()
def test_cached_batch_decoding_matches_uncached_decoding_of_each_line(paper_model, prefixes):
    for columns, texts, prefix in zip(decode_with_cache(paper_model, TEXTS, prefixes, 6), TEXTS, prefixes, strict=True):
        torch.testing.assert_close(columns, decode_without_cache(paper_model, texts, prefix, 6), atol=2e-4, rtol=0)


@torch.inference_mode()
def test_select_rows_preserves_states_of_remaining_rows(paper_model, prefixes):
    full, reduced = (paper_model.start_decoding(TEXTS, prefixes, 4) for _ in range(2))
    rows = torch.arange(3, device=full.state.device)
    for step, columns in enumerate(torch.randn(4, 3, 8, device=rows.device)):
        if step == 2:
            reduced.select_rows(rows := rows[::2])
        full.append(columns)
        reduced.append(columns[rows])
    torch.testing.assert_close(reduced.state, full.state[rows], atol=1e-4, rtol=0)


@torch.inference_mode()
def test_step_over_whole_cache_matches_append(paper_model, prefixes):
    decoder, columns = paper_model.start_decoding(TEXTS, prefixes, 6), prefixes[0][:3]
    state = decoder.step(columns, torch.tensor([12], device=columns.device))
    decoder.append(columns)
    torch.testing.assert_close(state, decoder.state, atol=1e-4, rtol=0)


def test_paper_emuru_samples_prefix_from_request_seed(paper_model, prefixes, monkeypatch):
    reference, sampled = ReferenceEncoding("abc", prefixes[0], torch.zeros_like(prefixes[0])), []

    def record_prefixes(texts, columns, max_steps):
        sampled.extend(columns)
        return PaperEmuru.start_decoding(paper_model, texts, columns, max_steps)

    monkeypatch.setattr(paper_model, "start_decoding", record_prefixes)
    paper_model.generate([TextRequest("a", reference, np.random.default_rng(seed)) for seed in (0, 1, 0)])
    assert torch.equal(sampled[0], sampled[2])
    assert not torch.equal(sampled[0], sampled[1])


@torch.inference_mode()
@pytest.mark.parametrize("device", DEVICES)
def test_segment_decoding_matches_teacher_forcing(device):
    model = build_segment_model("emuru").to(device)
    network, columns = model.network, torch.randn(5, 32, device=device)
    line = ReferenceLine(normalize_line(STYLE.ink_mask).ink_mask[:, :PREFIX_WIDTH], "", np.zeros(0))
    [reference] = model.encode_references([line])
    requests = [TextRequest(text, reference, np.random.default_rng(0)) for text in ("ba", "Nguyễn")]
    decoder = model.start_decoding(requests, 5)
    for column in columns:
        decoder.append(column.expand(len(decoder.state), -1))
    characters = encode_texts(["ba"], model.config.alphabet, device)
    conditions = network.encode_text(
        characters, characters[:, 0] > 0, network.from_writer(reference.writer.embedding[None])
    )
    prefix = model.encode_columns(stack_ink([line.ink_mask], 1, device))
    states, _ = network(conditions, prefix, columns[None], characters.new_zeros(1, 6))
    torch.testing.assert_close(decoder.state[0], states[0, -1], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("device", DEVICES)
def test_bfloat16_preserves_word_widths(device):
    model = load_generator_model("emuru", get_bundled_checkpoint("emuru")).to(device)

    def generate_widths():
        return [ink_mask.shape[1] for ink_mask in model.generate(build_requests(model, ["ba", "Nguyễn"]))]

    expected = generate_widths()
    model.network.to(torch.bfloat16)
    assert generate_widths() == pytest.approx(expected, abs=16)


def parse_columns(pattern):
    """Return a column for each character of `pattern`: "#" is ink and "." is blank."""
    return torch.tensor([[1.0, 0] if character == "." else [0, 1.0] for character in pattern])


@pytest.mark.parametrize(
    ("reference", "continuation", "expected_length"),
    [
        ("####..####", "####..####.", 12),
        ("." * 30 + "####..####" + "." * 30, "####..####.", 12),  # blank margins
        ("####..####", "." * 12 + "####..####.", 24),  # a late start
        ("####..####", "####" + "." * 15 + "####.", 25),  # a wide gap, before the expected ink is complete
        ("####" + "." * 14 + "####", "#######" + "." * 20 + "##.", 31),  # a writer whose gaps are all wide
        ("####..####", "####..#", -1),  # a loop
        ("####..####", "##.", -1),  # truncated
        ("####..####", ".", -1),
    ],
)
def test_blank_run_criterion_returns_length_or_failure(reference, continuation, expected_length):
    classifier = BlankClassifier(torch.tensor([[1.0, 0]]), torch.tensor(0.5))
    criterion = BlankRunCriterion(classifier, [("ab cd", "ef gh")], [parse_columns(reference)])
    columns = parse_columns(continuation.ljust(criterion.max_steps, continuation[-1]))
    lengths = (
        criterion.update(step, torch.tensor([0]), None, column[None]).item() for step, column in enumerate(columns)
    )
    assert next(filter(None, lengths)) == expected_length
