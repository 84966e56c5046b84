"""Reads images whose labels are in sidecar text files, as for kraken and Tesseract, and unlabeled images."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain

from handwriting.datasets.formats.image_lookup import fold_name
from handwriting.datasets.labeled_line import InvalidRow, LabeledLine, Row
from handwriting.datasets.split_names import parse_split_name
from handwriting.image.io import is_image_name
from handwriting.utils.errors import UserError
from handwriting.utils.storage import FileRange, StoragePath, read_text

_VARIANT_SUFFIXES = (".bin", ".nrm")  # OCRopus and kraken name a binarized or normalized line LINE.bin.png and so on


def _list_stems(image: StoragePath) -> list[str]:
    stem = str(image).rpartition(".")[0]
    return [stem, str(image), *(stem.removesuffix(suffix) for suffix in _VARIANT_SUFFIXES)]


def match_sidecars(files: Sequence[StoragePath], suffix: str) -> list[tuple[StoragePath | None, StoragePath | None]]:
    """Return (image, sidecar) pairs, in which None marks a missing file. Sidecar names end in `suffix`."""
    sidecars = {str(file)[: -len(suffix)]: file for file in files if file.name.lower().endswith(suffix)}
    stems_by_image = {file: _list_stems(file) for file in files if is_image_name(file.name)}
    # Case is ignored only for a sidecar that no image matches exactly.
    unmatched = defaultdict(list)
    for stem in sidecars.keys() - chain.from_iterable(stems_by_image.values()):
        unmatched[fold_name(stem)].append(sidecars[stem])
    pairs: list[tuple[StoragePath | None, StoragePath | None]] = []
    for image, stems in stems_by_image.items():
        exact_matches = (sidecars[stem] for stem in stems if stem in sidecars)
        folded_matches = (matches[0] for stem in stems if len(matches := unmatched.get(fold_name(stem), [])) == 1)
        pairs.append((image, next(chain(exact_matches, folded_matches), None)))
    matched = {sidecar for _, sidecar in pairs}
    return pairs + [(None, sidecar) for sidecar in sidecars.values() if sidecar not in matched]


def _read_label(path: StoragePath) -> str:
    lines = list(filter(str.strip, read_text(path).splitlines()))
    if len(lines) > 1:
        raise UserError(f"{path}: has {len(lines)} lines of text; label single lines")
    return "".join(lines)


def read_sidecars(directory: StoragePath, files: Sequence[StoragePath], suffix: str) -> Iterator[Row]:
    """Yield a row for each image or orphaned sidecar in `files`, named relative to `directory`."""
    image_by_sidecar: dict[StoragePath, StoragePath] = {}
    pairs, origin = match_sidecars(files, suffix), f"{directory} (images and their {suffix} files)"
    split_names = [parse_split_name(image.stem) if image else "" for image, _ in pairs]
    # A few images may be named after a label such as "test", so file names define splits only if most do.
    if 2 * split_names.count("") >= len(split_names) or len(set(split_names)) == 1:
        split_names = [""] * len(split_names)
    for (image, sidecar), split_name in zip(pairs, split_names, strict=True):
        try:
            if not image:
                raise UserError(f"{sidecar}: has no image of the same name; add the image, or remove this file")
            # Two variants of one line could end up on different sides of the split.
            if sidecar and (first_image := image_by_sidecar.setdefault(sidecar, image)) != image:
                if image.stem.endswith(_VARIANT_SUFFIXES):
                    continue
                raise UserError(f"{image}: {first_image} has the same label file; remove one of them")
            name, text = str(image).removeprefix(str(directory)).lstrip("/\\"), _read_label(sidecar) if sidecar else ""
            yield LabeledLine(str(image), name, text, "", FileRange(image), split_name=split_name, origin=origin)
        except UserError as error:
            yield InvalidRow(str(error), split_name=split_name)
