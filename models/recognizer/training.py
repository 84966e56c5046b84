"""The convolutional recognizer's presets and training task."""

from handwriting.image.ops import HEIGHT
from handwriting.unicode import fold_variants
from handwriting.utils.errors import UserError
from models.checkpoint import TRAIN_COMMAND
from models.data.line_store import LineStore
from models.optimization import OptimizationConfig
from models.recognizer.ctc import ConvolutionalRecognizer, CtcConfig, CtcRecognizer, collect_symbols
from models.training.task import Task, TaskConfig

_COMPACT = CtcConfig(symbols="", channels=(32, 64, 96), hidden=80, layers=4, height=HEIGHT, is_convolutional=True)
_PRESETS = {
    "compact": _COMPACT,
    "base": _COMPACT.model_copy(update={"channels": (64, 128, 192), "hidden": 128, "layers": 8, "dropout": 0.1}),
}
_DROPPED_FRACTION = 0.02  # of the real lines; a higher value would drop hard examples along with wrong labels


def build_recognizer_task(config: TaskConfig) -> Task:
    """Return the task of `models.train recognizer`."""
    checkpoint = config.init_checkpoint
    base_model = CtcRecognizer.load(checkpoint) if checkpoint else ConvolutionalRecognizer(_PRESETS[config.preset])
    if not isinstance(base_model, ConvolutionalRecognizer):
        raise UserError(f"{checkpoint}: is a CRNN; continue it with '{TRAIN_COMMAND} reader'")
    alphabet = "".join(sorted(set(fold_variants(config.get_alphabet(base_model.config.alphabet)))))
    symbols = collect_symbols([base_model.config.symbols, alphabet])
    model = base_model.copy_with_config(symbols=symbols, alphabet=alphabet)
    store = LineStore(config.build_sources(alphabet, _DROPPED_FRACTION, aligns_all=False), config.device)
    batch_size = config.choose_batch_size(cpu=8, cuda=128)
    return Task(
        model,
        OptimizationConfig(batch_size, config.choose_learning_rate(3e-3), weight_decay=0.08),
        sample_batch=lambda line_count, rng: model.collate_packed(store.sample_strip(line_count, rng)),
    )
