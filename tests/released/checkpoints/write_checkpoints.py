"""Write the archives in this directory. Run it with a checkout of version 0.2.0 (commit b7f1e7f) as PYTHONPATH."""

import tarfile
import tempfile
import zlib
from pathlib import Path
from pkgutil import resolve_name

import numpy as np
import torch

PERIOD = 61  # the weights repeat, so that networks whose size 0.2.0 fixes compress to a few kilobytes
ALPHABET = ' "25PThnrúầ“”'


def build_models():
    """Return a model of each type and variant by archive name. The module paths are those of 0.2.0."""

    def build(name, config_name, **fields):
        module = name.partition(":")[0]
        return resolve_name(f"models.{name}")(resolve_name(f"models.{module}:{config_name}")(**fields))

    def build_generator(name, preset, **fields):
        model_class = resolve_name(f"models.{name}.model:{name.title()}")
        return model_class(model_class.presets[preset][0].model_copy(update={"alphabet": ALPHABET, **fields}))

    emuru = {"width": 16, "feed_forward": 16, "heads": 2, "head_width": 8, "encoder_layers": 1, "decoder_layers": 2}
    constant = {"context_width": 16, "content_layers": 1, "unet_channels": (32, 32), "patch_width": 8, "codes": 8}
    compact_vae = resolve_name("models.vae.model:COMPACT_VAE")
    symbols = resolve_name("models.reader.model:symbols_of")([ALPHABET])
    return {
        "emuru": build_generator("emuru", "compact", flow_width=16, **emuru),
        "emuru-paper": build_generator("emuru", "paper", **emuru),
        "constant": build_generator("constant", "compact", **constant),
        "constant-paper": build_generator("constant", "paper", vae=compact_vae, style_backbone="compact", **constant),
        "emuru-vae": resolve_name("models.vae.model:Vae")(compact_vae),
        "reader": build("reader.model:Reader", "ReaderConfig", symbols=symbols, channels=(8, 8, 8), hidden=8),
        "gauge": build("gauge.model:Gauge", "GaugeConfig"),
        "emuru-htr": build("vae.text_helper:TextHelper", "TextHelperConfig", alphabet=ALPHABET),
        "emuru-writer": build("vae.writer_helper:WriterHelper", "WriterHelperConfig", fonts=("a.ttf", "b.ttf")),
    }


if __name__ == "__main__":
    for archive_name, model in build_models().items():
        for name, parameter in model.named_parameters():
            values = np.random.RandomState(zlib.crc32(name.encode()) % 4).uniform(-0.02, 0.02, PERIOD)
            parameter.data.copy_(torch.from_numpy(np.resize(values, parameter.shape)))
            if name == "network.t5_to_end.bias":
                parameter.data -= 3  # so that a word has some columns before it ends
        model.history = model.history.model_copy(update={"steps": 7, "minutes": 0.5, "real_images": ("0123abcd",)})
        with tempfile.TemporaryDirectory() as directory:
            model.save(Path(directory))
            with tarfile.open(Path(__file__).with_name(f"{archive_name}.tar.xz"), "w:xz") as archive:
                for path in sorted(Path(directory).iterdir()):
                    archive.add(path, path.name)
