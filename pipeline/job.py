"""The job specification that workers receive, and the functions that build each stage's components from it."""

import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from itertools import filterfalse
from pathlib import Path

from handwriting.datasets.labeled_line import LabeledLine
from handwriting.pen.fonts import list_font_files
from handwriting.pen.generator import Pen
from handwriting.style.sampler import PenStyleSampler, RealStyleSampler
from handwriting.text.filtering import UnsupportedTextError
from handwriting.text.sampler import TextSampler
from handwriting.types import Generator
from handwriting.unicode import decompose, fold_variants
from handwriting.utils.cache import fetch_local_path
from handwriting.utils.errors import UserError
from handwriting.utils.storage import StoragePath, compute_file_digest, compute_json_digest
from models.checkpoint import OTHER_LANGUAGES_HINT, get_default_verifier, list_checkpoint_files
from models.registry import load_metadata
from pipeline import GeneratorName
from pipeline.recipe import Recipe

type StyleSampler = RealStyleSampler | PenStyleSampler

_COVERAGE_SAMPLE_SIZE = 500
_MIN_COVERAGE = 0.9  # of a generator's fraction of the lines
_MAX_LISTED_CHARACTERS = 20
_ALPHABET_HINT = f"choose another --recipe or --generator pen, {OTHER_LANGUAGES_HINT}"


@dataclass(frozen=True, slots=True)
class JobSpec:
    """Everything that the Beam subprocess and its workers need. The first three fields determine the samples."""

    recipe: Recipe
    style_lines: Sequence[LabeledLine] = ()  # real style references; without them, the pen renders references
    device: str = "auto"

    output_path: StoragePath = Path()
    worker_count: int = 1
    beam_arguments: Sequence[str] = ()
    run_id: str = ""
    attempt_id: str = field(default_factory=lambda: uuid.uuid4().hex)  # differs between launches of one run
    # Workers compare these with their own values.
    product_version: str = field(default_factory=lambda: version("inkmill"))
    input_digests: dict[str, str] = field(default_factory=dict)


def has_runner_option(beam_arguments: Sequence[str]) -> bool:
    """Return whether `beam_arguments` select a runner, whose workers may be on other machines."""
    return any(argument.partition("=")[0] == "--runner" for argument in beam_arguments)


def fetch_checkpoints(recipe: Recipe) -> dict[str, Path]:
    """Return a local directory for every model that the run loads, by model type."""
    directories = {model_type: fetch_local_path(path) for model_type, path in recipe.checkpoints.items()}
    if directories and not recipe.read_back.checkpoint:
        configs = (load_metadata(directories[name], name).config for name in recipe.neural_generators)
        directories["reader"] = get_default_verifier(configs)
    return directories


def build_character_filter(recipe: Recipe, name: GeneratorName) -> Callable[[str], bool]:
    """Return the generator's `supports_character` predicate, without loading torch or any weights."""
    if name not in recipe.neural_generators:
        return build_generator(JobSpec(recipe), name).supports_character
    checkpoints = fetch_checkpoints(recipe)
    alphabet = {" ", *load_metadata(checkpoints[name], name).config.get("alphabet", "")}
    symbols = set(load_metadata(checkpoints["reader"], "reader").config.get("symbols", ""))
    return lambda character: set(text := fold_variants(character)) <= alphabet and set(decompose(text)) <= symbols


def build_text_sampler(recipe: Recipe) -> TextSampler:
    """Return a sampler of texts whose characters the recipe's generators support."""
    filters = [build_character_filter(recipe, name) for name in recipe.generator_fractions]

    def supports_character(character: str) -> bool:
        return any(is_supported(character) for is_supported in filters)

    return TextSampler(
        recipe.text, recipe.seed, supports_character, restrict_alphabet="pen" not in recipe.generator_fractions
    )


def build_validated_text_sampler(recipe: Recipe) -> TextSampler:
    """Return `build_text_sampler(recipe)`, or raise `UserError` if a generator supports too little of its text."""
    fractions = recipe.generator_fractions
    try:
        text_sampler = build_text_sampler(recipe)
        texts = [text_sampler.sample_line(index) for index in range(_COVERAGE_SAMPLE_SIZE)]
    except UnsupportedTextError as error:
        if not recipe.text.characters.issuperset(error.characters):
            raise
        characters = " ".join(error.characters)
        if "pen" in fractions:
            raise UserError(f"no available font supports {characters}; pass fonts that do with --fonts") from None
        names = " and ".join(fractions)
        raise UserError(f"the weights of {names} do not support {characters}; {_ALPHABET_HINT}") from None
    for name, fraction in fractions.items():
        supports_character = build_character_filter(recipe, name)
        unsupported = [sorted(filterfalse(supports_character, set(text))) for text in texts]
        if (coverage := unsupported.count([]) / len(texts)) < _MIN_COVERAGE * fraction:
            counts = Counter(character for line_characters in unsupported for character in line_characters)
            characters = " ".join(character for character, _ in counts.most_common(_MAX_LISTED_CHARACTERS))
            raise UserError(
                f"{name} supports {coverage:.0%} of the text lines, but its share is {fraction:.0%}; "
                f"it lacks {characters}; {_ALPHABET_HINT}"
            )
    return text_sampler


def build_style_sampler(job: JobSpec, text_sampler: TextSampler) -> StyleSampler:
    """Return a sampler of the job's real style references or, if it has none, of pen lines."""
    if job.style_lines:
        return RealStyleSampler(job.style_lines, job.recipe.seed)
    return PenStyleSampler(text_sampler.sample_line, job.recipe.seed)


def limit_torch_threads() -> None:
    """Make torch use one thread for the calling thread's operations, since float sums depend on the thread count."""
    import torch  # imported late: the launcher and pen-only runs do not load torch

    if torch.get_num_threads() > 1:
        torch.set_num_threads(1)


def build_generator(job: JobSpec, name: GeneratorName) -> Generator:
    """Return the generator `name`. A neural generator is loaded onto `job.device`, with its read-back recognizer."""
    recipe = job.recipe
    if name == "pen":
        return Pen(recipe.pen, recipe.height)
    # Imported late: the launcher and pen-only runs do not load torch.
    from models.device import choose_worker_device
    from models.inference.loading import load_line_generator

    checkpoints = fetch_checkpoints(recipe)
    read_back = recipe.read_back.model_copy(update={"checkpoint": checkpoints["reader"]})
    return load_line_generator(
        name, checkpoints[name], read_back, choose_worker_device(job.device), recipe.generators[name].steps
    )


def _compute_files_digest(paths: Iterable[Path]) -> str:
    return compute_json_digest(list(map(compute_file_digest, paths)))


def compute_input_digests(job: JobSpec, text_sampler: TextSampler) -> dict[str, str]:
    """Return content digests of the text, style references, fonts and checkpoints."""
    checkpoints = fetch_checkpoints(job.recipe)
    return {
        "text": text_sampler.digest,
        "styles": compute_json_digest([(line.digest, line.text, line.writer) for line in job.style_lines]),
        "fonts": _compute_files_digest(list_font_files(job.recipe.pen.fonts)),
        **{model_type: _compute_files_digest(list_checkpoint_files(path)) for model_type, path in checkpoints.items()},
    }
