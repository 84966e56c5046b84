from collections import Counter
from dataclasses import replace
from itertools import islice
from unittest.mock import Mock

import numpy as np
import pytest

from handwriting.utils.errors import UserError
from pipeline.generation import CompressedLine, PartialShard, generate_lines, iterate_samples, sample_styles
from pipeline.job import JobSpec, build_text_sampler
from pipeline.sharding import ShardSpec
from tests.pipeline.utils import DigitRejectingGenerator, write_corpus
from tests.utils import SENTENCES, build_recipe, generate_in_process, read_run_samples

PEN_ONLY = ("generators.emuru.share=0", "generators.constant.share=0")
TEXTS = ["một", "2", "ba", "4", "năm", "6", "bảy", "8"]


@pytest.fixture(scope="module")
def text_sampler():
    return build_text_sampler(build_recipe(*PEN_ONLY))


def create_shard(texts, **quotas):
    spec = ShardSpec(index=0, sample_indices=range(len(texts)), quotas=quotas, seed=0)
    return PartialShard(spec=spec, pending_texts=dict(enumerate(texts)))


def test_generate_lines_leaves_failed_texts_to_next_generator(pen, text_sampler):
    shard = create_shard(TEXTS, emuru=4, pen=4)
    for generator in (DigitRejectingGenerator(), pen):
        shard = generate_lines(shard, generator.name, generator, text_sampler, None)
    lines = [shard.lines[index].line for index in range(8)]
    assert [line.text for line in lines] == TEXTS
    assert [line.generator for line in lines] == ["emuru", "pen"] * 4
    assert shard.stats.replaced_indices == ()


def test_generate_lines_replaces_failed_texts_without_next_generator(text_sampler):
    shard = generate_lines(create_shard(TEXTS, emuru=8), "emuru", DigitRejectingGenerator(), text_sampler, None)
    assert sorted(shard.lines) == list(range(8))
    assert [shard.lines[index].line.text for index in range(0, 8, 2)] == TEXTS[::2]
    assert shard.stats.replaced_indices == (1, 3, 5, 7)
    assert shard.stats.failed_line_counts["emuru"] >= 4


def test_generate_lines_does_not_modify_its_input(pen, text_sampler):
    shard = create_shard(TEXTS, pen=8)
    generate_lines(shard, "pen", pen, text_sampler, None)
    assert shard == create_shard(TEXTS, pen=8)


def test_sample_styles_samples_exactly_the_references_that_generator_uses(text_sampler):
    generator, style_sampler = DigitRejectingGenerator(), Mock()
    generator.needs_style = True
    shard = sample_styles(create_shard(SENTENCES[1:4], emuru=2), "emuru", generator.supports_character, style_sampler)
    assert generate_lines(shard, "emuru", generator, text_sampler, style_sampler).lines.keys() == shard.styles.keys()
    assert len(style_sampler.mock_calls) == 2


def test_compressed_line_restores_non_contiguous_ink_mask(pen):
    line = pen.render_line(SENTENCES[0], 0)
    line = replace(line, ink_mask=line.ink_mask[:, ::2])
    compressed = CompressedLine.compress(line)
    np.testing.assert_array_equal(compressed.decompress().ink_mask, line.ink_mask)
    assert len(compressed.data) < line.ink_mask.size / 2


def test_iterate_samples_matches_pen_run(tmp_path):
    samples = list(iterate_samples(JobSpec(build_recipe("count=40", *PEN_ONLY))))
    assert samples == read_run_samples(generate_in_process(tmp_path, "--count", 40))


def test_iterate_samples_yields_first_samples_of_huge_recipe():
    samples = islice(iterate_samples(JobSpec(build_recipe("count=1000000000", *PEN_ONLY))), 3)
    assert [sample.index for sample in samples] == [0, 1, 2]


def test_iterate_samples_mixes_generators(tmp_path):
    corpus = write_corpus(tmp_path, "ba", "hai")
    recipe = build_recipe("count=20", f"text.files=['{corpus}']")
    samples = iterate_samples(JobSpec(recipe, device="cpu"))
    assert Counter(sample.generator for sample in samples) == {"pen": 18, "emuru": 1, "constant": 1}


def test_iterate_samples_validates_inputs_before_iteration(tmp_path):
    with pytest.raises(UserError, match="你"):
        iterate_samples(JobSpec(build_recipe(f"text.files=['{write_corpus(tmp_path, '你好')}']")))
