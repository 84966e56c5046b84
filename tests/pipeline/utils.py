"""Test doubles and shortcuts for the pipeline's tests."""

from typing import override

import numpy as np

from handwriting.types import GenerationResult, GenerationStats, Generator, RenderedLine
from pipeline.arguments import parse_arguments
from pipeline.preparation import prepare_run


class DigitRejectingGenerator(Generator):
    """Returns a blank line for each text without digits, and fails on the others."""

    name = "emuru"
    needs_style = False

    @override
    def supports_character(self, character):
        return True

    @override
    def generate(self, requests):
        ink_mask = np.zeros((64, 64), np.uint8)
        lines = [
            None if any(map(str.isdigit, request.text)) else RenderedLine(request.text, ink_mask, self.name, "")
            for request in requests
        ]
        return GenerationResult(lines, GenerationStats(attempted=len(requests)))


def prepare_from_arguments(*arguments):
    return prepare_run(parse_arguments(list(map(str, ["--recipe", "vietnamese", *arguments])), "pipeline.run"))


def write_corpus(directory, *lines):
    (path := directory / "corpus.txt").write_text("\n".join(lines), encoding="utf-8")
    return path
