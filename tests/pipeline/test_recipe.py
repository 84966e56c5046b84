import re

import pytest

from handwriting.utils.errors import UserError
from models import checkpoint
from models.checkpoint import get_bundled_checkpoint
from pipeline.init import init
from pipeline.recipe import load_recipe
from recipes import list_builtin_recipes
from tests.pipeline.utils import prepare_from_arguments


@pytest.fixture
def hub_recipe_path(tmp_path, monkeypatch):
    """A recipe that names two Hugging Face ids, of which only the one in use can be downloaded."""
    downloads = {"someone/emuru": get_bundled_checkpoint("emuru")}
    monkeypatch.setattr(checkpoint, "_download_from_hub", lambda name, *_, **__: downloads[name])
    generators = "{emuru: {checkpoint: someone/emuru}, constant: {share: 0, checkpoint: never/fetched}}"
    (path := tmp_path / "recipe.yaml").write_text(f"extends: vietnamese\ngenerators: {generators}")
    return path


def test_load_recipe_applies_overrides():
    recipe = load_recipe("english", ["count=7", "augment.blur=0"])
    assert (recipe.text.language, recipe.count, recipe.augment.blur) == ("en", 7, 0)


def test_load_recipe_resolves_paths_relative_to_file(tmp_path):
    (path := tmp_path / "recipe.yaml").write_text("extends: english\ntext: {files: [corpus.txt]}")
    assert list(load_recipe(path).text.files) == [tmp_path / "corpus.txt"]


def test_load_recipe_downloads_only_checkpoints_in_use(hub_recipe_path):
    assert load_recipe(hub_recipe_path).checkpoints["emuru"] == get_bundled_checkpoint("emuru")


def test_prepare_run_treats_hub_id_as_path_if_its_parent_exists(hub_recipe_path, tmp_path):
    (tmp_path / "someone").mkdir()
    with pytest.raises(UserError, match=f"{tmp_path}/someone/emuru"):
        prepare_from_arguments("--recipe", hub_recipe_path)


@pytest.mark.parametrize("name", list_builtin_recipes())
def test_init_writes_defaults_of_builtin_recipe(tmp_path, name):
    init(["--recipe", name, "--out", str(path := tmp_path / "recipe.yaml")])
    assert load_recipe(path) == load_recipe(name)
    path.write_text(re.sub(r"(?m)^#", "", path.read_text(encoding="utf-8")), encoding="utf-8")  # uncomment all keys
    assert load_recipe(path) == load_recipe(name)


def test_init_rejects_existing_file(tmp_path):
    (path := tmp_path / "recipe.yaml").write_text("user's file")
    with pytest.raises(UserError, match="already exists"):
        init(["--recipe", "english", "--out", str(path)])
