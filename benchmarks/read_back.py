"""Measure how often read-back accepts correct and corrupted labels. The baseline is an exact string match."""

import sys
from collections.abc import Callable, Sequence
from itertools import batched
from pathlib import Path

import numpy as np

from benchmarks.common import load_benchmark_recipe
from handwriting.datasets.loading import load_labeled_lines
from handwriting.image.normalization import deskew, extract_line_ink, normalize_line
from handwriting.pen.generator import Pen
from handwriting.text.sampler import TextSampler
from handwriting.types import InkMask
from handwriting.unicode import TONES, compose, split_letter
from handwriting.utils.cli import Parser, run_command
from handwriting.utils.rng import choose_random, create_rng
from models.checkpoint import get_bundled_checkpoint
from models.inference.verification import Verifier
from models.recognizer.ctc import CtcRecognizer
from pipeline.recipe import Recipe

_WORD_COUNT = 1000
_BATCH_SIZE = 64

type LabeledWord = tuple[InkMask, str]


def _change_accent(word: str, rng: np.random.Generator) -> str:
    """Change the tone mark of a vowel, preferring one that already has a mark."""
    vowel_indices = [index for index, letter in enumerate(word) if split_letter(letter)[0].lower() in "aeiouy"]
    if not vowel_indices:
        return word
    toned_indices = [index for index in vowel_indices if split_letter(word[index])[-1] in TONES]
    index = choose_random(rng, toned_indices or vowel_indices)
    base = split_letter(word[index]).rstrip("".join(TONES))
    replacements = [letter for tone in ("", *TONES) if (letter := compose(base + tone)) != word[index]]
    return word[:index] + choose_random(rng, replacements) + word[index + 1 :]


def _change_letter(word: str, rng: np.random.Generator) -> str:
    """Replace or delete one character."""
    index = int(rng.integers(len(word)))
    return word[:index] + choose_random(rng, ["", *"acdeghilmnortuv"]) + word[index + 1 :]


def _load_real_words(path: Path, rng: np.random.Generator) -> list[LabeledWord]:
    lines = load_labeled_lines(path)
    selected_lines = (lines[index] for index in rng.permutation(len(lines))[:_WORD_COUNT])
    return [(extract_line_ink(line.load_image()), line.text) for line in selected_lines]


def _generate_pen_words(recipe: Recipe, rng: np.random.Generator) -> list[LabeledWord]:
    pen = Pen(recipe.pen)
    sampler = TextSampler(recipe.text, recipe.seed, pen.supports_character)
    texts = [choose_random(rng, sampler.sample_line(index).split()) for index in range(_WORD_COUNT)]
    return [(deskew(pen.render_line(text, seed).ink_mask), text) for seed, text in enumerate(texts)]


def _format_pass_rates(words: Sequence[LabeledWord], verifier: Verifier, recognizer: CtcRecognizer) -> str:
    pass_count = 0
    for batch in batched(words, _BATCH_SIZE, strict=False):
        ink_masks = [normalize_line(np.pad(ink_mask, 4)).ink_mask for ink_mask, _ in batch]
        pass_count += sum(
            not result.rejection_reason for result in verifier.verify_segments(ink_masks, [label for _, label in batch])
        )
    predictions = recognizer.predict([recognizer.preprocess(255 - ink_mask) for ink_mask, _ in words])
    match_count = sum(prediction == label for prediction, (_, label) in zip(predictions, words, strict=True))
    return f"{pass_count / len(words):.1%} of {len(words)} pass ({match_count / len(words):.1%} match exactly)"


def main(arguments: Sequence[str]) -> None:
    """Print the pass rates for correct labels and for each type of corruption."""
    parser = Parser("benchmarks.read_back", __doc__)
    parser.add_argument("--real", type=Path, metavar="DATA", help="images of single words (default: pen words)")
    parser.add_argument("--reader", type=Path, default=get_bundled_checkpoint("recognizer"), metavar="CHECKPOINT")
    parser.add_argument("--confidence", type=float, help="default: read_back.confidence of the Vietnamese recipe")
    options = parser.parse_args(arguments)
    recipe, rng = load_benchmark_recipe("vietnamese"), create_rng(0, "read-back")
    recognizer = CtcRecognizer.load(options.reader)
    verifier = Verifier(recognizer, options.confidence or recipe.read_back.confidence)
    words = _load_real_words(options.real, rng) if options.real else _generate_pen_words(recipe, rng)
    words = [(ink_mask, label) for ink_mask, label in words if all(map(recognizer.supports_character, label))]
    print("correct label:", _format_pass_rates(words, verifier, recognizer))
    corruptions: dict[str, Callable[[str, np.random.Generator], str]] = {
        "one accent changed": _change_accent,
        "one letter changed": _change_letter,
        "another word": lambda _, rng: choose_random(rng, words)[1],
    }
    for name, corrupt_label in corruptions.items():
        corrupted_words = [
            (ink_mask, new_label)
            for ink_mask, label in words
            if (new_label := corrupt_label(label, rng)) not in ("", label)
        ]
        print(f"{name}:", _format_pass_rates(corrupted_words, verifier, recognizer))


if __name__ == "__main__":
    sys.exit(run_command(main))
