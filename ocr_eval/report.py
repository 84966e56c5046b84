"""Write the outputs of a lift experiment: lift.json, lift.md, lift.html and the recommended checkpoint."""

import io
import shlex
import shutil
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from handwriting.datasets.labeled_line import LabeledLine
from handwriting.image.ops import HEIGHT, resize_to_height
from handwriting.utils.cli import get_command_name
from handwriting.utils.errors import UserError
from handwriting.utils.storage import FileRange, translate_storage_errors, write_atomically
from handwriting.utils.templating import build_data_url, build_png_url, render_template
from models.read import LineRecognizer
from ocr_eval.results import MIXED, RESULT_FILE, SYNTHETIC_ONLY, LiftResult

_MARKDOWN_FILE = "lift.md"
_HTML_FILE = "lift.html"
_CANDIDATES_FILE = "label-next.txt"
_CANDIDATES_HEADER = "# The unlabeled images with the most expected errors, which are the most useful to label.\n"
_CANDIDATE_COUNT = 50
_CHECKPOINT_DIRECTORY = "reader"
_MARKER_FILE = "copied-by-lift"  # marks a checkpoint directory that the next experiment may replace
# A file is an earlier experiment's output if its first `_HEADER_BYTES` bytes contain its signature.
_SIGNATURES = {
    RESULT_FILE: b'"format_version"',
    _MARKDOWN_FILE: b"| Trained on ",
    _HTML_FILE: b"inkmill: OCR gain",
    _CANDIDATES_FILE: _CANDIDATES_HEADER.strip().encode(),
}
_HEADER_BYTES = 1000
_MAX_ANNOTATED_CURVES = 3

type Curves = Mapping[str, Mapping[int, float]]  # curve name -> number of real lines -> CER in percent


def plot_curves(panels: Mapping[str, Curves]) -> bytes:
    """Return a PNG of CER against the number of real lines. The keys of `panels` are the subplot titles."""
    figure = Figure((1.5 + 4 * len(panels), 3.6), dpi=110, layout="constrained")
    for axes, (title, curves) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        # The counts are evenly spaced, because a logarithmic axis cannot show 0.
        counts = sorted({count for curve in curves.values() for count in curve})
        handles = []
        for curve in curves.values():
            points = [(counts.index(count), cer) for count, cer in sorted(curve.items())]
            handles += axes.plot(*zip(*points, strict=True), marker="o")
            if len(curves) > _MAX_ANNOTATED_CURVES:
                continue
            for position, cer in points:
                is_highest = all(cer >= other.get(counts[position], 0) for other in curves.values())
                offset = (5, 5) if is_highest else (5, -12)  # separates the annotations of nearby points
                axes.annotate(f"{cer:.1f}", (position, cer), offset, textcoords="offset points", fontsize=9)
        axes.set_xticks(range(len(counts)), [f"{count:,}" for count in counts])
        axes.margins(0.12)
        axes.set(xlabel="Real training lines", ylabel="CER (%)", ylim=(0, None), title=title)
        axes.spines[["top", "right"]].set_visible(False)
        for text in axes.legend(handles, list(curves), frameon=False).get_texts():
            text.set_parse_math(False)  # the names are directory names, which may contain "$"
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    return buffer.getvalue()


def _build_curves(result: LiftResult) -> Curves:
    """Return a curve per synthetic set. Each point uses the schedule with the lowest validation CER."""
    curves: dict[str, dict[int, float]] = defaultdict(dict)
    for arm in sorted(result.arms, key=lambda arm: (arm.synthetic_set, -arm.validation_cer)):
        if arm.real_lines or not result.real_lines_behind_shards:
            name = arm.name
            if arm.synthetic_set:
                name = name.replace(SYNTHETIC_ONLY if not arm.real_lines else MIXED, f"with {arm.synthetic_set}")
            curves[name][arm.real_lines] = arm.rates["cer"].value
    return curves


def _format_read_command(output_directory: Path) -> str:
    checkpoint = shlex.quote(str(output_directory / _CHECKPOINT_DIRECTORY))
    return f"{get_command_name('models.read')} --checkpoint {checkpoint} IMAGE..."


def _render_html(result: LiftResult, test: Sequence[LabeledLine], output_directory: Path) -> str:
    return render_template(
        "ocr_eval",
        "lift.html.jinja",
        result=result,
        plot_url=build_data_url("png", plot_curves({"": _build_curves(result)})) if len(result.arms) > 1 else None,
        worst_lines=[
            (error, build_png_url(resize_to_height(test[error.line].load_image(), HEIGHT)))
            for error in result.worst_lines
        ],
        read_command=_format_read_command(output_directory),
    )


def format_summary(result: LiftResult | None, output_directory: Path) -> str:
    """Return the text that a command prints after an experiment or, if `result` is None, after self-training alone."""
    lines = ["The recognizer is not scored, because there are no labeled test lines."]
    if result:
        lines = [result.format_markdown(), f"CER plot, worst lines and confusions: {output_directory / _HTML_FILE}"]
    if not result or any(arm.unlabeled_lines for arm in result.arms):
        lines.append(f"The images to label next: {output_directory / _CANDIDATES_FILE}")
    lines.append(f"To transcribe new images with the saved recognizer:\n  {_format_read_command(output_directory)}")
    return "\n".join(lines)


def write_labeling_candidates(unlabeled: Sequence[LabeledLine], output_directory: Path, device: str) -> None:
    """List the images on which the saved recognizer expects the most character errors, worst first."""
    recognizer = LineRecognizer(output_directory / _CHECKPOINT_DIRECTORY, device)
    predictions = recognizer.predict_with_confidence(line.load_image() for line in unlabeled)
    error_counts = [len(text) * (1 - confidence) for text, confidence in predictions]
    ranked = sorted(zip(error_counts, (line.name for line in unlabeled), strict=True), reverse=True)
    names = "".join(f"{name}\n" for _, name in ranked[:_CANDIDATE_COUNT])
    write_atomically(output_directory / _CANDIDATES_FILE, _CANDIDATES_HEADER + names)


def check_output_directory(output_directory: Path) -> None:
    """Raise `UserError` if `write_outputs` would overwrite anything that an earlier experiment did not write."""
    message = "the evaluation would overwrite this path, which it did not create; move it, or choose another --out"
    checkpoint = output_directory / _CHECKPOINT_DIRECTORY
    if checkpoint.is_symlink() or (checkpoint.exists() and not (checkpoint / _MARKER_FILE).exists()):
        raise UserError(f"{checkpoint}: {message}")
    for name, signature in _SIGNATURES.items():
        if (path := output_directory / name).exists() and signature not in FileRange(path, size=_HEADER_BYTES).read():
            raise UserError(f"{path}: {message}")


def write_outputs(
    result: LiftResult | None, test: Sequence[LabeledLine], checkpoint: Path, output_directory: Path
) -> None:
    """Copy an arm's `checkpoint`, and write the reports of `result`. A failure leaves the previous copy in place."""
    check_output_directory(output_directory)  # again, because files may have been added during training
    target = output_directory / _CHECKPOINT_DIRECTORY
    staging, backup = (checkpoint.parents[1] / name for name in (".staged-reader", ".replaced-reader"))
    for directory in (staging, backup):
        shutil.rmtree(directory, ignore_errors=True)
    hint = "free some disk space and repeat the command, which reuses the trained arms"
    try:
        with translate_storage_errors(target, "cannot be written", hint):
            staging.mkdir()
            for file in checkpoint.iterdir():  # copytree would merge all errors into one long message
                shutil.copyfile(file, staging / file.name)
            (staging / _MARKER_FILE).write_text(
                f"Copied from arm {checkpoint.parent.name}. The next experiment replaces this directory.\n"
            )
            if result:
                write_atomically(output_directory / RESULT_FILE, result.model_dump_json(indent=1))
            if target.exists():
                target.rename(backup)
            staging.rename(target)
    finally:
        for directory in (staging, backup):
            shutil.rmtree(directory, ignore_errors=True)
    if result:
        write_atomically(output_directory / _MARKDOWN_FILE, result.format_markdown())
        write_atomically(output_directory / _HTML_FILE, _render_html(result, test, output_directory))
