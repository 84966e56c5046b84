import pytest
import torch
import transformers
from tokenizers import pre_tokenizers

from handwriting.utils.errors import UserError
from models.recognizer.trocr import TrOcr
from models.registry import load_recognizer


@pytest.fixture(scope="module")
def trocr_directory(tmp_path_factory):
    """A checkpoint with the real classes and file layout, small enough to train in seconds."""
    directory = tmp_path_factory.mktemp("trocr")
    names = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = transformers.RobertaTokenizer(vocab={name: index for index, name in enumerate(names)}, merges=[])
    image_processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    transformers.TrOCRProcessor(image_processor, tokenizer).save_pretrained(directory)
    encoder = transformers.ViTConfig(
        hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=64, image_size=32, patch_size=16
    )
    decoder = transformers.TrOCRConfig(
        vocab_size=len(names), d_model=32, decoder_layers=1, decoder_attention_heads=2, decoder_ffn_dim=64, dropout=0
    )
    torch.manual_seed(0)
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(encoder, decoder)
    transformers.VisionEncoderDecoderModel(config).save_pretrained(directory)
    return directory


@pytest.mark.integration
def test_trocr_predicts_its_training_lines_after_saving(trocr_directory, pen, tmp_path):
    model = TrOcr.from_pretrained(str(trocr_directory))
    texts = ["hổ", "Bà </s>"]
    images = [255 - pen.render_line(text, 0).ink_mask for text in texts]
    batch = model.collate(list(zip(map(model.preprocess, images), texts, strict=True)))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(120):
        optimizer.zero_grad()
        model.compute_losses(batch)["tokens"].backward()
        optimizer.step()
    (tmp_path / "reader").mkdir()
    model.save(tmp_path / "reader")
    assert load_recognizer(tmp_path / "reader", "cpu").predict_images(images) == texts


def test_from_pretrained_rejects_a_directory_without_a_model(tmp_path):
    with pytest.raises(UserError, match="not a TrOCR model"):
        TrOcr.from_pretrained(str(tmp_path))
