"""The stages that turn a shard spec into samples, as pure functions without Beam or storage.

`pipeline.transforms` wraps each stage in a DoFn, and `iterate_samples` calls them in the current process.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import batched, chain, islice

import numpy as np
import pyarrow as pa

from handwriting.augment.augmenter import Augmenter
from handwriting.text.sampler import TextSampler
from handwriting.types import GenerationStats, Generator, LineRequest, RenderedLine, Sample, StyleReference
from handwriting.utils.errors import UserError
from handwriting.utils.rng import create_rng, sample_seed
from pipeline import GeneratorName
from pipeline.job import JobSpec, StyleSampler, build_generator, build_style_sampler, build_validated_text_sampler
from pipeline.recipe import MAX_LINE_COUNT
from pipeline.sharding import ShardSpec, plan_shard

# A generator may fail on this many lines of a shard, plus a number for each line that it completes.
_BASE_FAILURE_LIMIT = 15
_FAILURE_LIMIT_PER_SUCCESS = 3
_REPLACEMENTS_PER_LINE = 200
_MAX_PRESAMPLED_STYLES = 256  # bounds the size of a shard element; references can be full-resolution scans
_AUGMENTATION_BATCH_SIZE = 64
_INK_CODEC = "lz4_raw"  # shrinks ink masks about fivefold, for 1% of the pen's time
# The in-memory shards of `iterate_samples` start small for low latency, and double in size for throughput.
_MIN_STREAMING_SHARD_LINES = 16
_MAX_STREAMING_SHARD_LINES = 1024


@dataclass(frozen=True, slots=True, kw_only=True)
class ShardStats:
    """Counts and timings that the stages accumulate for one shard."""

    generation: dict[str, GenerationStats] = field(default_factory=dict)  # by generator
    failed_line_counts: dict[str, int] = field(default_factory=dict)  # by generator
    replaced_indices: tuple[int, ...] = ()  # samples whose text was replaced, because generation failed
    cpu_fallback: str | None = None  # why the models ran on the CPU under --device auto
    stage_seconds: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class CompressedLine:
    """A `RenderedLine` with a compressed ink mask. Uncompressed, the masks of one shard can take gigabytes."""

    line: RenderedLine  # with an empty ink mask
    shape: tuple[int, ...]
    data: bytes

    @staticmethod
    def compress(line: RenderedLine) -> CompressedLine:
        """Compress `line` losslessly."""
        data = pa.compress(np.ascontiguousarray(line.ink_mask), _INK_CODEC, asbytes=True)
        return CompressedLine(replace(line, ink_mask=np.empty(0, np.uint8)), line.ink_mask.shape, data)

    def decompress(self) -> RenderedLine:
        """Return the original line."""
        pixels = pa.decompress(self.data, self.shape[0] * self.shape[1], _INK_CODEC)
        return replace(self.line, ink_mask=np.frombuffer(pixels, np.uint8).reshape(self.shape))


@dataclass(frozen=True, slots=True, kw_only=True)
class PartialShard:
    """A shard before augmentation. The dicts are keyed by sample index."""

    spec: ShardSpec
    pending_texts: dict[int, str]
    styles: dict[int, StyleReference] = field(default_factory=dict)  # for the next generator
    lines: dict[int, CompressedLine] = field(default_factory=dict)
    stats: ShardStats = field(default_factory=ShardStats)


@dataclass(frozen=True, slots=True, kw_only=True)
class CompleteShard:
    """A shard's samples in index order, ready to be written."""

    spec: ShardSpec
    samples: list[Sample]
    stats: ShardStats


def sample_texts(spec: ShardSpec, text_sampler: TextSampler) -> PartialShard:
    """Return a shard in which the text of every sample is pending."""
    texts = {index: text_sampler.sample_line(index) for index in spec.sample_indices}
    return PartialShard(spec=spec, pending_texts=texts)


def _shuffle_pending_texts(shard: PartialShard, name: GeneratorName) -> list[tuple[int, str]]:
    """Return (index, text) pairs in the order in which the generator `name` takes them."""
    rng = create_rng(shard.spec.seed, f"{name} order", shard.spec.index)
    return [(index, shard.pending_texts[index]) for index in rng.permutation(sorted(shard.pending_texts)).tolist()]


def _iterate_replacement_texts(spec: ShardSpec, text_sampler: TextSampler) -> Iterator[tuple[int, str]]:
    """Yield (index, text) pairs from an index range that lies beyond the run and is reserved for this shard."""
    for offset in range(len(spec.sample_indices) * _REPLACEMENTS_PER_LINE):
        index = MAX_LINE_COUNT + spec.sample_indices.start * _REPLACEMENTS_PER_LINE + offset
        yield index, text_sampler.sample_line(index)


def sample_styles(
    shard: PartialShard, name: GeneratorName, supports_character: Callable[[str], bool], style_sampler: StyleSampler
) -> PartialShard:
    """Add the style references of the first texts that the generator `name` will take.

    Which other texts it takes depends on its failures, so `generate_lines` samples their references on demand.
    """
    indices = (index for index, text in _shuffle_pending_texts(shard, name) if all(map(supports_character, set(text))))
    style_count = min(shard.spec.quotas[name], _MAX_PRESAMPLED_STYLES)
    styles = {index: style_sampler.sample_reference(index) for index in islice(indices, style_count)}
    return replace(shard, styles=styles)


def generate_lines(
    shard: PartialShard,
    name: GeneratorName,
    generator: Generator,
    text_sampler: TextSampler,
    style_sampler: StyleSampler,
) -> PartialShard:
    """Render the quota of the generator `name` from the pending texts.

    A text on which it fails stays pending for the next generator. If too few texts succeed, replacement texts
    fill the quota. Raises `UserError` if the generator fails too often.
    """
    spec = shard.spec
    if not (quota := spec.quotas.get(name)):
        return shard

    def create_request(index: int, text: str) -> LineRequest:
        style = (shard.styles.get(index) or style_sampler.sample_reference(index)) if generator.needs_style else None
        return LineRequest(text, sample_seed(create_rng(spec.seed, name, index)), style)

    texts = chain(_shuffle_pending_texts(shard, name), _iterate_replacement_texts(spec, text_sampler))
    candidates = ((index, text) for index, text in texts if generator.supports_text(text))
    pending_texts, replaced_indices = dict(shard.pending_texts), list(shard.stats.replaced_indices)
    lines: dict[int, CompressedLine] = {}
    stats, failure_count = GenerationStats(), 0
    while len(lines) < quota:
        batch = dict(islice(candidates, min(quota - len(lines), generator.batch_size)))
        if not batch or failure_count > _BASE_FAILURE_LIMIT + _FAILURE_LIMIT_PER_SUCCESS * len(lines):
            reasons = ", ".join(f"{reason} {count}" for reason, count in stats.rejected.most_common())
            raise UserError(
                f"{name} cannot meet its share: it generated {len(lines)} lines and failed on {failure_count} "
                f"(rejected words: {reasons or 'no text in its alphabet'}); "
                "try other --styles or a better --checkpoint, or use --generator pen"
            )
        result = generator.generate([create_request(index, text) for index, text in batch.items()])
        stats += result.stats
        for index, line in zip(batch, result.lines, strict=True):
            if line is None:
                failure_count += 1
                continue
            if index not in pending_texts:  # a replacement text takes the lowest pending index
                index = min(pending_texts)
                replaced_indices.append(index)
            del pending_texts[index]
            lines[index] = CompressedLine.compress(line)
    shard_stats = replace(
        shard.stats,
        generation=shard.stats.generation | {name: stats},
        failed_line_counts=shard.stats.failed_line_counts | {name: failure_count},
        replaced_indices=tuple(replaced_indices),
    )
    return PartialShard(spec=spec, pending_texts=pending_texts, lines=shard.lines | lines, stats=shard_stats)


def augment_lines(shard: PartialShard, augmenter: Augmenter) -> CompleteShard:
    """Composite each line onto paper, degrade it, and encode it as a JPEG."""
    samples = []
    for indices in batched(sorted(shard.lines), _AUGMENTATION_BATCH_SIZE, strict=False):
        lines = [shard.lines[index].decompress() for index in indices]
        seeds = [sample_seed(create_rng(shard.spec.seed, "augment", index)) for index in indices]
        results = augmenter.augment_lines(lines, seeds)
        for index, line, seed, (image, words) in zip(indices, lines, seeds, results, strict=True):
            jpeg, (height, width) = augmenter.encode_jpeg(image, seed), image.shape[:2]
            samples.append(Sample(index, line.text, jpeg, line.generator, line.style, width, height, words))
    return CompleteShard(spec=shard.spec, samples=samples, stats=shard.stats)


def build_shard_function(job: JobSpec, text_sampler: TextSampler) -> Callable[[ShardSpec], list[Sample]]:
    """Load the job's generators, and return a function that generates a shard's samples in this process."""
    generators = {name: build_generator(job, name) for name in job.recipe.generator_fractions}
    style_sampler = build_style_sampler(job, text_sampler)
    augmenter = Augmenter(job.recipe.augment, job.recipe.height)

    def generate_samples(spec: ShardSpec) -> list[Sample]:
        shard = sample_texts(spec, text_sampler)
        for name, generator in generators.items():
            shard = generate_lines(shard, name, generator, text_sampler, style_sampler)
        return augment_lines(shard, augmenter).samples

    return generate_samples


def _plan_streaming_shards(job: JobSpec) -> Iterator[ShardSpec]:
    index = start = 0
    while start < job.recipe.count:
        line_count = min(max(start, _MIN_STREAMING_SHARD_LINES), _MAX_STREAMING_SHARD_LINES, job.recipe.count - start)
        yield plan_shard(job.recipe, index, start, start + line_count)
        index, start = index + 1, start + line_count


def iterate_samples(job: JobSpec) -> Iterator[Sample]:
    """Return an iterator over the samples of `job.recipe` in index order, generated in this process.

    Invalid inputs raise `UserError` from this call, before iteration. A pen-only recipe gives exactly the samples
    of a run. A mix has a run's texts and proportions, but may assign a text to another generator.
    """
    generate_samples = build_shard_function(job, build_validated_text_sampler(job.recipe))
    return chain.from_iterable(map(generate_samples, _plan_streaming_shards(job)))
