"""Audit an export from inside its trainer, and shorten the training. `benchmarks.trainers` puts this on PYTHONPATH.

It runs in the trainer's environment, so it must stay compatible with Python 3.10. Except for TrOCR, random weights of
the same shapes replace the pretrained weights. The loss of an example is the trainer's loss function applied to
untrained logits, with as many frames as the trainer's network produces for that example.
"""

import atexit
import json
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from itertools import chain, cycle, islice
from pathlib import Path
from typing import Any

STEP_COUNT = 20
STEP_BATCH_SIZE = 2
_EPOCH_COUNT = 3  # a shuffled loader with drop_last skips different examples in each epoch
_THUMBNAIL_SIZE = (64, 8)
_DUMMY_WIDTH_PIXELS = 512  # of the image that measures a network's frames per pixel

REPORT: dict[str, Any] = {
    "train": [],  # [label, loss] for each example
    "val": [],  # [label, thumbnail] for each example
    "step_losses": [],
    "pretrained_characters": None,  # None if no pretrained weights are loaded
    "not_loaded": [],  # names of pretrained tensors
}


def create_thumbnail(image: Any) -> list[int]:
    """Return the grayscale pixels of a small copy of a PIL `image`, for comparing images across processes."""
    return list(image.convert("L").resize(_THUMBNAIL_SIZE).tobytes())


def _open_image(source: Any) -> Any:
    from PIL import Image

    return Image.open(source)


def _collect_indices(batch_sampler: Iterable[Iterable[Any]]) -> set[Any]:
    return {index for _ in range(_EPOCH_COUNT) for batch in batch_sampler for index in batch}


def _patch_function(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace `owner.name` with `wrapper`, which receives the original as its first argument."""
    original = getattr(owner, name)
    setattr(owner, name, lambda *arguments, **options: wrapper(original, *arguments, **options))


def _record_shape_mismatches(pretrained: Mapping[str, Any], actual: Mapping[str, Any]) -> None:
    REPORT["not_loaded"] = [
        name for name in pretrained if name not in actual or pretrained[name].shape != actual[name].shape
    ]


def _probe_vietocr(checkout: Path) -> None:
    import torch
    import yaml
    from vietocr.tool import config, translate, utils

    config.download_config = lambda name: yaml.safe_load((checkout / "config" / name).read_text(encoding="utf-8"))
    pretrained_config = config.Cfg.load_config_from_name("vgg_transformer")
    pretrained_config["device"], pretrained_config["cnn"]["pretrained"] = "cpu", False
    pretrained = translate.build_model(pretrained_config)[0].state_dict()
    torch.save(pretrained, "pretrained.pth")
    utils.download_weights = lambda *_, **__: "pretrained.pth"
    from vietocr.model.trainer import Trainer

    def train(original: Any, trainer: Any) -> None:
        actual = trainer.model.state_dict()
        REPORT["pretrained_characters"] = pretrained_config["vocab"]
        REPORT["not_loaded"] = [
            name
            for name, tensor in pretrained.items()
            if tensor.ndim and not torch.equal(actual[name][: len(tensor)], tensor)
        ]
        if not trainer.vocab.chars.startswith(pretrained_config["vocab"]):
            REPORT["not_loaded"].append("the order of the vocabulary")
        dataset = trainer.train_gen.dataset
        for index in _collect_indices(trainer.train_gen.batch_sampler):
            content, label, _ = dataset.read_buffer(index)
            sizes = dataset.image_height, dataset.image_min_width, dataset.image_max_width
            if translate.resize(*_open_image(content).size, *sizes)[0] != dataset.get_bucket(index):
                raise ValueError(f"The width of example {index} differs from that of its bucket.")
            tokens = trainer.vocab.encode(label)
            loss = trainer.criterion(torch.randn(len(tokens) - 1, len(trainer.vocab)), torch.tensor(tokens[1:]))
            REPORT["train"].append([trainer.vocab.decode(tokens), loss.item()])
        for index in _collect_indices(trainer.valid_gen.batch_sampler):
            content, label, _ = trainer.valid_gen.dataset.read_buffer(index)
            REPORT["val"].append([label, create_thumbnail(_open_image(content))])
        trainer.train_gen.sampler.batch_size = trainer.train_gen.batch_sampler.batch_size = STEP_BATCH_SIZE
        trainer.num_iters = STEP_COUNT
        original(trainer)
        trainer.validate()
        REPORT["step_losses"] = [loss for _, loss in trainer.train_losses]

    _patch_function(Trainer, "train", train)


def _audit_paddle_examples(loader: Any, model: Any, criterion: Any) -> None:
    import paddle

    dataset = loader.dataset
    sampled_keys = _collect_indices(loader.batch_sampler)  # each starts with (width, height, index)
    [encode] = [operator for operator in dataset.ops if type(operator).__name__ == "MultiLabelEncode"]
    characters = encode.ctc_encode.character
    model.train()
    frame_count = min(
        model.backbone(paddle.rand([2, 3, height, width])).shape[-1]
        for width, height in {key[:2] for key in sampled_keys}
    )
    for index in {key[2] for key in sampled_keys}:
        label = dataset.data_lines[index].decode().removesuffix("\n").split("\t")[1]
        if encoded := encode({"image": None, "label": label}):
            targets = [paddle.to_tensor(encoded[key][None]) for key in ("label_ctc", "length")]
            loss = criterion.loss_funcs["CTCLoss"](paddle.rand([1, frame_count, len(characters)]), [None, *targets])
            text = "".join(characters[symbol] for symbol in encoded["label_ctc"][: encoded["length"]])
            REPORT["train"].append([text, float(loss["loss"])])


def _probe_paddleocr(checkout: Path) -> None:
    sys.argv += ["-o", "Global.use_gpu=false", "Global.epoch_num=1", f"Global.eval_batch_step=[0,{STEP_COUNT - 1}]"]
    sys.argv += [f"Global.save_model_dir={Path(os.environ['INKMILL_PROBE_REPORT']).parent / 'output'}"]
    sys.path.insert(0, str(checkout))
    from ppocr.modeling.architectures import build_model
    from ppocr.postprocess import build_post_process
    from tools import program

    def train(
        original: Any,
        config: Any,
        loader: Any,
        validation_loader: Any,
        device: Any,
        model: Any,
        criterion: Any,
        *arguments: Any,
    ) -> None:
        pretrained_config = program.load_config(os.environ["INKMILL_PROBE_CONFIG"])
        characters = build_post_process(pretrained_config["PostProcess"], pretrained_config["Global"]).character
        sizes = {"CTCLabelDecode": len(characters), "NRTRLabelDecode": len(characters) + 3}
        pretrained_config["Architecture"]["Head"]["out_channels_list"] = sizes
        _record_shape_mismatches(build_model(pretrained_config["Architecture"]).state_dict(), model.state_dict())
        REPORT["pretrained_characters"] = "".join(characters[1:])
        _audit_paddle_examples(loader, model, criterion)
        dataset = validation_loader.dataset
        for index in _collect_indices(validation_loader.batch_sampler):
            name, label = dataset.data_lines[index].decode().removesuffix("\n").split("\t")
            if dataset[index][3] == len(label):  # PaddleOCR replaces an invalid example with the next one
                REPORT["val"].append([label, create_thumbnail(_open_image(Path(dataset.data_dir, name)))])
        loader.batch_sampler = [batch[:STEP_BATCH_SIZE] for batch in islice(cycle(loader.batch_sampler), STEP_COUNT)]
        loader.num_workers = validation_loader.num_workers = 0
        criterion.register_forward_post_hook(lambda _, __, loss: REPORT["step_losses"].append(float(loss["loss"])))
        original(config, loader, validation_loader, device, model, criterion, *arguments)

    _patch_function(program, "train", train)


def _probe_lightning(lightning: Any, audit_data: Callable[[Any, Any], None]) -> None:
    class ProbeCallback(lightning.Callback):  # type: ignore[misc]
        def on_train_start(self, trainer: Any, model: Any) -> None:
            audit_data(trainer.datamodule, model)

        def on_train_batch_end(self, trainer: Any, model: Any, outputs: Any, *_: Any, **__: Any) -> None:
            REPORT["step_losses"].append(float(outputs["loss"]))

    def fit(original: Any, trainer: Any, *arguments: Any, **options: Any) -> Any:
        trainer.callbacks.append(ProbeCallback())
        trainer.limit_train_batches, trainer.fit_loop.max_epochs = STEP_COUNT, 1
        return original(trainer, *arguments, **options)

    _patch_function(lightning.Trainer, "fit", fit)


def _probe_parseq(checkout: Path) -> None:
    output_directory = Path(os.environ["INKMILL_PROBE_REPORT"]).parent / "output"
    sys.argv += [f"model.batch_size={STEP_BATCH_SIZE}", f"hydra.run.dir={output_directory}"]
    sys.path.insert(0, str(checkout))
    import pytorch_lightning
    import torch
    from strhub.models import utils

    pretrained = utils.create_model("parseq")
    utils.get_pretrained_weights = lambda _: pretrained.model.state_dict()

    def audit_data(data_module: Any, model: Any) -> None:
        _record_shape_mismatches(pretrained.state_dict(), model.state_dict())
        REPORT["pretrained_characters"] = pretrained.hparams.charset_train
        [dataset], [validation_dataset] = data_module.train_dataset.datasets, data_module.val_dataset.datasets
        for index in _collect_indices(data_module.train_dataloader().batch_sampler):
            targets = model.tokenizer.encode([dataset.labels[index]])[0, 1:]
            loss = torch.nn.functional.cross_entropy(torch.randn(len(targets), model.model.head.out_features), targets)
            REPORT["train"].append([dataset.labels[index], loss.item()])
        transform, validation_dataset.transform = validation_dataset.transform, create_thumbnail
        REPORT["val"] = [validation_dataset[index][::-1] for index in range(len(validation_dataset))]
        validation_dataset.transform = transform

    _probe_lightning(pytorch_lightning, audit_data)


def _probe_pylaia(_: Path) -> None:
    import pytorch_lightning
    import torch
    from laia.utils import SymbolsTable

    def audit_data(data_module: Any, model: Any) -> None:
        dataset, validation_dataset, symbols = data_module.tr_ds, data_module.va_ds, SymbolsTable("syms.txt")
        height = _open_image(dataset._imgs[0]).height
        with torch.no_grad():
            frame_width = _DUMMY_WIDTH_PIXELS // len(model.model(torch.rand(1, 1, height, _DUMMY_WIDTH_PIXELS)))

        def decode_tokens(tokens: str) -> str:
            return "".join(tokens.split()).replace("<space>", " ")

        for index in _collect_indices(data_module.train_dataloader().batch_sampler):
            logits = torch.randn(_open_image(dataset._imgs[index]).width // frame_width, 1, len(symbols))
            loss = model.criterion(logits, [[symbols[token] for token in dataset._txts[index].split()]])
            REPORT["train"].append([decode_tokens(dataset._txts[index]), float(loss or 0)])
        for path, tokens in zip(validation_dataset._imgs, validation_dataset._txts, strict=True):
            REPORT["val"].append([decode_tokens(tokens), create_thumbnail(_open_image(path))])

    _probe_lightning(pytorch_lightning, audit_data)


def _probe_kraken(_: Path) -> None:
    import lightning
    import torch

    def audit_data(data_module: Any, model: Any) -> None:
        dataset, validation_dataset = data_module.train_set.dataset, data_module.val_set.dataset
        with torch.no_grad():
            _, class_count, _, frame_count = model.net(torch.rand(1, 1, model.height, _DUMMY_WIDTH_PIXELS))[0].shape
        for index in _collect_indices(data_module.train_dataloader().batch_sampler):
            (path, _), target = dataset.training_set[index]
            width, height = _open_image(path).size
            logits = torch.randn(width * model.height * frame_count // (height * _DUMMY_WIDTH_PIXELS), 1, class_count)
            loss = model.net.criterion(logits.log_softmax(2), target, [len(logits)], [len(target)])
            REPORT["train"].append([dataset._gt[index], loss.item()])
        for (path, _), label in zip(validation_dataset._images, validation_dataset._gt, strict=True):
            REPORT["val"].append([label, create_thumbnail(_open_image(path))])

    _probe_lightning(lightning, audit_data)


def _probe_doctr(_: Path) -> None:
    output_directory = Path(os.environ["INKMILL_PROBE_REPORT"]).parent
    sys.argv += ["--epochs", "1", "-j", "0", "-b", str(STEP_BATCH_SIZE), "--output_dir", str(output_directory)]
    import torch
    from doctr.models.recognition import CRNN, crnn_vgg16_bn

    pretrained, models = crnn_vgg16_bn(pretrained=False, pretrained_backbone=False), []

    def load_weights(model: Any, _: str, ignore_keys: list[str] | None = None) -> None:
        _record_shape_mismatches(pretrained.state_dict(), model.state_dict())
        REPORT["not_loaded"] = sorted({*REPORT["not_loaded"], *(ignore_keys or ())})
        REPORT["pretrained_characters"] = pretrained.vocab
        models.append(model)

    def iterate_loader(original: Any, loader: Any) -> Any:
        """Audit on the first next() instead of on iter(), because tqdm creates an iterator that it never uses."""
        dataset, [model] = loader.dataset, models
        if not model.training:
            REPORT["val"] = [
                [label, create_thumbnail(_open_image(Path(dataset.root, name)))] for name, label in dataset.data
            ]
            yield from original(loader)
            return
        with torch.no_grad():
            logits = model(*dataset.collate_fn([dataset[0]]), return_model_output=True)["out_map"]
        for index in _collect_indices(loader.batch_sampler):
            label = dataset.data[index][1]
            REPORT["train"].append([label, model.compute_loss(logits, [label]).item()])
        model.register_forward_hook(
            lambda _, __, output: REPORT["step_losses"].append(output["loss"].item()) if model.training else None
        )
        yield from islice(original(loader), STEP_COUNT)

    CRNN.from_pretrained = load_weights
    _patch_function(torch.utils.data.DataLoader, "__iter__", iterate_loader)


def _probe_trocr(_: Path) -> None:
    import torch
    from transformers import Trainer, VisionEncoderDecoderModel

    def load_model(original: Any, name: str) -> Any:
        model, loading_info = original(name, output_loading_info=True)
        REPORT["not_loaded"] = sorted(map(str, loading_info["mismatched_keys"]))
        for module in list(model.modules()):  # keep one layer per stack, so that the steps are fast on a CPU
            if isinstance(module, torch.nn.ModuleList):
                del module[1:]
        return model

    def train(original: Any, trainer: Any) -> None:
        tokenizer, labels = trainer.processing_class.tokenizer, trainer.train_dataset["text"][:]
        logits = torch.randn(1, len(tokenizer)).log_softmax(1)
        for label in labels:
            tokens = tokenizer(label).input_ids[: trainer.model.generation_config.max_length]
            text = tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            REPORT["train"].append([text, -logits[0, tokens].mean().item()])
        REPORT["val"] = [[example["text"], create_thumbnail(example["image"])] for example in trainer.eval_dataset]
        REPORT["pretrained_characters"] = "".join(set(chain.from_iterable(labels)))  # its tokenizer works on bytes
        trainer.args.max_steps, trainer.args.logging_steps, trainer.args.save_strategy = STEP_COUNT, 1, "no"
        trainer.args.per_device_train_batch_size = trainer._train_batch_size = 1
        original(trainer)
        REPORT["step_losses"] = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    _patch_function(VisionEncoderDecoderModel, "from_pretrained", load_model)
    _patch_function(Trainer, "train", train)


def _write_report(path: Path, process_id: int) -> None:
    if os.getpid() == process_id and REPORT["train"]:  # skip loader workers and commands that do not train
        path.write_text(json.dumps(REPORT), encoding="ascii")


if __name__ == "sitecustomize" and (export_format := os.environ.pop("INKMILL_PROBE_FORMAT", None)):
    atexit.register(_write_report, Path(os.environ["INKMILL_PROBE_REPORT"]), os.getpid())
    {
        "vietocr": _probe_vietocr,
        "paddleocr": _probe_paddleocr,
        "lmdb": _probe_parseq,
        "pylaia": _probe_pylaia,
        "gt-txt": _probe_kraken,
        "doctr": _probe_doctr,
        "parquet": _probe_trocr,
    }[export_format](Path(os.environ["INKMILL_PROBE_CHECKOUT"]))
