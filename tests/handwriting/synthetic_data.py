"""Small datasets of random strokes, which are much faster to generate than pen lines."""

import cv2
import numpy as np
from PIL import Image

from handwriting.datasets.labeled_line import LabeledLine
from handwriting.datasets.loading import load_labeled_lines


def draw_strokes(seed, width=160):
    points = np.random.default_rng(seed).integers((6, 8), (width - 6, 32), (24, 2))
    image = np.full((40, width), 255, np.uint8)
    polyline = points[points[:, 0].argsort()].astype(np.int32)
    return cv2.polylines(image, [polyline], isClosed=False, color=(0,), thickness=2)


def make_line(seed, writer="", text="label"):
    encoded = cv2.imencode(".bmp", draw_strokes(seed))[1].tobytes()
    return LabeledLine(f"{seed}.bmp", f"{seed}.bmp", text, writer, encoded)


def write_files(root, files, first_seed=0):
    """Write `files`, which maps each relative path to its content, or to None for a unique image."""
    for seed, (name, content) in enumerate(files.items(), first_seed):
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            Image.fromarray(draw_strokes(seed)).save(path)
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


def write_dataset(root, labels, first_seed=0, writer_count=5):
    """Write 0.png, 1.png and so on, with a labels.tsv."""
    rows = [f"{index}.png\t{label}\tw{index % writer_count}\n" for index, label in enumerate(labels)]
    images = {f"{index}.png": None for index in range(len(labels))}
    return write_files(root, images | {"labels.tsv": "file\ttext\twriter\n" + "".join(rows)}, first_seed)


def load_labels(path, split="train", **options):
    return [line.text for line in load_labeled_lines(path, split, **options)]


def load_labels_and_digests(path, split="train", **options):
    return [(line.text, line.digest) for line in load_labeled_lines(path, split, **options)]
