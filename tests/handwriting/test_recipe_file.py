import pytest

from handwriting.recipe_file import read_recipe_file
from handwriting.utils.errors import UserError


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("text: {max_length: 40}\ncount: 5\ntext: {spaces: true}\n", "'text' is on line 1 and on line 3"),
        ("augment:\n  blur: 0\n  blur: 1\n", "'blur' is on line 2 and on line 3"),
        ("text: {extra_characters: Ã¼}\n", "line 1: has an encoding error"),
    ],
)
def test_read_recipe_file_rejects_duplicate_keys_and_mojibake(tmp_path, content, message):
    (path := tmp_path / "recipe.yaml").write_text(content, encoding="utf-8")
    with pytest.raises(UserError, match=message):
        read_recipe_file(str(path))


@pytest.mark.parametrize(
    ("content", "expected"),
    [("count: 0100\n", {"count": 100}), ("a: &base {x: 1}\nb: {<<: *base, x: 2}\n", {"a": {"x": 1}, "b": {"x": 2}})],
    ids=["leading-zero", "merge-key"],
)
def test_read_recipe_file_parses_yaml_edge_cases(tmp_path, content, expected):
    (path := tmp_path / "recipe.yaml").write_text(content)
    assert read_recipe_file(str(path)).raw_config == expected
