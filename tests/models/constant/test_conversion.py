"""Loading the ckpt.pth that CONSTANT's authors published."""

import pytest
import torch

from handwriting.types import LineRequest
from handwriting.utils.errors import UserError
from models.constant.conversion import ENGLISH_ALPHABET, read_original_weights
from models.registry import load_generator_model, load_metadata
from pipeline.arguments import parse_arguments
from pipeline.job import build_generator, build_style_sampler
from pipeline.preparation import prepare_run


def save_pickle(directory, contents):
    torch.save(contents, directory / "ckpt.pth")
    return directory / "ckpt.pth"


def build_minimal_components(alphabet_size, style_token_count=24):
    """Return only the tensors from which the config is inferred, and one unexpected tensor."""
    return {
        "diffusion": {"model.input_blocks.0.0.weight": torch.zeros(32, 4, 3, 3), "model.extra": torch.zeros(1)},
        "style_extractor": {
            "codebook.embedding.weight": torch.zeros(16, 768),
            "atten_pool.pos_embed": torch.zeros(style_token_count + 1, 2),
        },
        "text_encoder": {"embedding.weight": torch.zeros(alphabet_size + 1, 32)},
    }


def test_read_original_weights_accepts_trainer_layout(tmp_path):
    components = build_minimal_components(53)
    extras = {"style_constrastive_enchance": {}, "patch_constrastive_enchance": {"mlps.0.0.bias": torch.zeros(256)}}
    expected_config, expected_tensors = read_original_weights(save_pickle(tmp_path, components))
    (directory := tmp_path / "trainer").mkdir()
    path = save_pickle(
        directory, {"model": components | extras, "optmizer": {"state": {}, "param_groups": []}, "cur_iter": 8}
    )
    config, tensors = read_original_weights(path)
    assert config == expected_config
    torch.testing.assert_close(tensors, expected_tensors)


def test_load_metadata_infers_config_from_shapes(tmp_path):
    config = load_metadata(save_pickle(tmp_path, build_minimal_components(53, 40)), "constant").config
    assert (config["alphabet"], config["style_width"], config["codes"]) == (ENGLISH_ALPHABET, 352, 16)


def test_load_metadata_requires_vocabulary_file_for_unknown_alphabet(tmp_path):
    path = save_pickle(tmp_path, build_minimal_components(3, style_token_count=4))
    with pytest.raises(UserError, match=r"has 3 characters.*vocab\.txt"):
        load_metadata(path, "constant")
    (tmp_path / "vocab.txt").write_bytes("\ufeff中文\r\n\r\n".encode())
    config = load_metadata(path, "constant").config
    assert (config["alphabet"], config["letter_pixels"], config["longest_part"]) == ("中文\n", 64, 1)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (build_minimal_components(53), r"missing: .*unexpected: diffusion.model.extra.*wrong shape: .*pos_embed"),
        ([1], "no diffusion, style_extractor, text_encoder"),
    ],
    ids=["tensors", "components"],
)
def test_load_reports_mismatched_keys(tmp_path, contents, message):
    with pytest.raises(UserError, match=message):
        load_generator_model("constant", save_pickle(tmp_path, contents).parent)


def test_load_rejects_truncated_file(tmp_path):
    path = save_pickle(tmp_path, build_minimal_components(53))
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(UserError, match="not a complete PyTorch file"):
        load_generator_model("constant", path)


def test_load_rejects_pickled_code_without_running_it(tmp_path):
    class Payload:
        def __reduce__(self):
            return (tmp_path / "executed").touch, ()

    with pytest.raises(UserError, match="could run code"):
        load_generator_model("constant", save_pickle(tmp_path, build_minimal_components(53) | {"cur_iter": Payload()}))
    assert not (tmp_path / "executed").exists()


@pytest.fixture(scope="module")
def prepared_run(original_constant):
    """Return a run with the original checkpoint, whose default is 50 steps, and 2 steps."""
    arguments = f"--recipe vietnamese --generator constant --checkpoint {original_constant}".split()
    return prepare_run(parse_arguments([*arguments, "--set", "generators.constant.steps=2"], "pipeline.run"))


def test_run_excludes_characters_outside_original_alphabet(prepared_run):
    excluded = set(prepared_run.manifest.text.left_out)
    assert {"Ố", "?"} <= excluded
    assert all(excluded.isdisjoint(prepared_run.text_sampler.sample_line(index)) for index in range(200))


def test_run_samples_original_checkpoint_with_recipe_step_count(prepared_run, monkeypatch):
    generator, timesteps = build_generator(prepared_run.job, "constant"), []
    style = build_style_sampler(prepared_run.job, prepared_run.text_sampler).sample_reference(0)
    monkeypatch.setattr(generator.verifier, "confidence", None)  # these weights are untrained
    generator.model.network.unet.register_forward_pre_hook(lambda _, inputs: timesteps.append(int(inputs[1][0])))
    [line], stats = generator.generate([LineRequest("là ba", 0, style)])
    assert stats.attempted == 2
    assert timesteps == [999, 499]  # both words are in one batch
    assert [word.text for word in line.words] == ["là", "ba"]
    assert all(line.ink_mask[:, max(0, int(word.left)) : int(word.right)].max() > 127 for word in line.words)
