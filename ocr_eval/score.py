"""Score the predictions of any OCR engine against labeled lines, and compare several engines on the same lines."""

import json
import logging
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path, PureWindowsPath

from handwriting.datasets.formats.tables import has_column, parse_delimited
from handwriting.datasets.labeled_line import LabeledLine
from handwriting.datasets.loading import load_labeled_lines
from handwriting.image.io import is_image_name
from handwriting.unicode import clean_text
from handwriting.utils.cli import Parser, add_skip_bad_rows_option, run_command
from handwriting.utils.errors import UserError
from handwriting.utils.storage import read_text, resolve_path
from ocr_eval.error_analysis import find_top_confusions
from ocr_eval.metrics import MIN_TEST_LINES, compute_bootstrap_rates, compute_estimates, count_errors
from ocr_eval.results import RATE_TITLES, format_markdown_table

logger = logging.getLogger(__name__)

_PREDICTION_COLUMN = "prediction"
_MAX_LISTED_CONFUSIONS = 10
_CHARACTER_NAMES = {"": "(none)", " ": "(space)"}


def read_predictions(path: Path) -> list[tuple[str, str]]:
    """Return (image name, text) pairs from a table, a JSON object, or a directory with a text file per image."""
    if path.is_dir():
        files = (file for file in sorted(path.rglob("*.txt")) if not file.name.endswith(".gt.txt"))
        return [(str(file.relative_to(path).with_suffix("")), read_text(file)) for file in files]
    if path.suffix.lower() != ".json":
        entries, _ = parse_delimited(path, _PREDICTION_COLUMN if has_column(path, _PREDICTION_COLUMN) else "")
        return [(entry.image_name.strip(), entry.text) for entry in entries]
    try:
        texts_by_name = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}: invalid JSON ({error}); write it again") from None
    if not (isinstance(texts_by_name, dict) and all(isinstance(text, str) for text in texts_by_name.values())):
        raise UserError(f'{path}: expected an object of image names and texts, such as {{"1.jpg": "text"}}')
    return list(texts_by_name.items())


def _get_reversed_path(name: str) -> tuple[str, ...]:
    """Return the components of `name` from the last to the first, ignoring case and an image extension."""
    path = PureWindowsPath(clean_text(name).casefold())
    return (path.stem if is_image_name(path.name) else path.name, *reversed(path.parent.parts))


def match_predictions(path: Path, lines: Sequence[LabeledLine]) -> dict[int, str]:
    """Return the predictions in `path` by index into `lines`. Two names match if one is a suffix of the other."""
    candidates_by_stem = defaultdict(list)
    for index, line in enumerate(lines):
        components = _get_reversed_path(line.name)
        candidates_by_stem[components[0]].append((index, components))
    texts: dict[int, str] = {}
    for name, text in read_predictions(path):
        components = _get_reversed_path(name)
        candidates = candidates_by_stem[components[0]]
        matches = {index: other for index, other in candidates if all(map(str.__eq__, components, other, strict=False))}
        if len(set(matches.values())) > 1:
            raise UserError(f"{path}: '{name}' matches several images of --real; add their directories to the names")
        for index in matches:
            if texts.setdefault(index, text) != text:
                raise UserError(f"{path}: has two different predictions for {lines[index].name}; remove one")
    if not texts:
        raise UserError(f"{path}: names no image of --real, such as {lines[0].name}; check the first column")
    return texts


def format_scores(labels: Sequence[str], predictions_by_name: Mapping[str, Sequence[str]]) -> str:
    """Return a table of each engine's rates and its paired difference from the first engine, then its confusions."""
    with_intervals = len(labels) >= MIN_TEST_LINES
    rates_by_name = {
        name: compute_bootstrap_rates(list(map(count_errors, labels, predictions, strict=True)))
        for name, predictions in predictions_by_name.items()
    }
    baseline, rows, confusion_lines = next(iter(rates_by_name.values())), [], []
    for name, rates in rates_by_name.items():
        estimates = compute_estimates(rates | {"change": rates["cer"] - baseline["cer"]}, with_intervals=with_intervals)
        row = {"Predictions": name, "CER": estimates["cer"].format_interval()}
        if len(rates_by_name) > 1:
            row["CER vs. first"] = "-" if rates is baseline else estimates["change"].format_interval("+.1f")
        rows.append(row | {title: estimates[rate].format_interval() for rate, title in RATE_TITLES.items()})
        confusions = [
            f"{' → '.join(_CHARACTER_NAMES.get(character, character) for character in (edit.written, edit.read))} "
            f"({edit.count})"
            for edit in find_top_confusions(labels, predictions_by_name[name])[:_MAX_LISTED_CONFUSIONS]
        ]
        confusion_lines.append(f"Most frequent confusions of {name}: {', '.join(confusions) or 'none'}")
    table = format_markdown_table([list(rows[0]), *(list(row.values()) for row in rows)])
    intervals = "with 95% paired bootstrap intervals" if with_intervals else "too few for confidence intervals"
    return "\n".join([table, "", f"Rates in % on {len(labels):,} lines, {intervals}.", *confusion_lines])


def score(arguments: Sequence[str]) -> None:
    """Run the command with `arguments`."""
    parser = Parser("ocr_eval.score", __doc__)
    add = parser.add_argument
    add("predictions", type=Path, nargs="+", metavar="PREDICTIONS", help="rows of an image name and its text")
    add("--real", type=resolve_path, required=True, metavar="DATA", help="the labeled lines")
    add("--subset", action="store_true", help="score only the lines that every PREDICTIONS file names")
    add_skip_bad_rows_option(parser)
    options = parser.parse_args(arguments)
    if missing_path := next((path for path in options.predictions if not path.exists()), None):
        raise UserError(f"{missing_path}: no such file or directory; check the path")
    lines = load_labeled_lines(options.real, "test", skip_bad_rows=options.skip_bad_rows)
    texts_by_path = {path: match_predictions(path, lines) for path in options.predictions}
    for path, texts in texts_by_path.items():
        # An engine that omits its hardest lines would otherwise get a better score.
        if len(texts) < len(lines) and not options.subset:
            example = next(line.name for index, line in enumerate(lines) if index not in texts)
            raise UserError(
                f"{path}: has no prediction for {len(lines) - len(texts):,} of {len(lines):,} lines, such as "
                f"{example}; add rows with an empty text, or pass --subset"
            )
    indices = [index for index in range(len(lines)) if all(index in texts for texts in texts_by_path.values())]
    if not indices:
        raise UserError("the PREDICTIONS files have no line in common; score them separately")
    predictions = {str(path): [texts[index] for index in indices] for path, texts in texts_by_path.items()}
    print(format_scores([lines[index].text for index in indices], predictions))


if __name__ == "__main__":
    sys.exit(run_command(score))
