"""Reads a recipe's YAML and merges it with its parent recipe and --set overrides. Callers validate the result."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, override

import yaml

from handwriting.unicode import describe_encoding_error, is_mojibake
from handwriting.utils.errors import UserError
from handwriting.utils.storage import StoragePath, read_text, resolve_path
from recipes import list_builtin_recipes

ConfigDict = dict[str, Any]


@dataclass(frozen=True, slots=True, kw_only=True)
class RecipeFile:
    """A recipe before validation."""

    name: str
    raw_config: ConfigDict
    user_overrides: ConfigDict  # the keys that the user set, as opposed to a built-in recipe
    directory: StoragePath  # the base of its relative paths


def merge_configs(base: ConfigDict, overrides: ConfigDict) -> ConfigDict:
    """Merge mappings recursively. Any other value in `overrides`, including a list, replaces that in `base`."""
    merged = dict(base)
    for key, value in overrides.items():
        are_mappings = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = merge_configs(base[key], value) if are_mappings else value
    return merged


class _RecipeLoader(yaml.SafeLoader):
    """Rejects duplicate keys, and reads 010 as decimal instead of octal."""

    @override
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        line_numbers: dict[str, int] = {}
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                line_number = key.start_mark.line + 1
                if previous := line_numbers.get(key.value):
                    raise ValueError(f"the key '{key.value}' is on line {previous} and on line {line_number}")
                line_numbers[key.value] = line_number
        return super().construct_mapping(node, deep)

    def construct_decimal(self, node: yaml.ScalarNode) -> int:
        return int(node.value) if node.value.isdecimal() else self.construct_yaml_int(node)


_RecipeLoader.add_constructor("tag:yaml.org,2002:int", _RecipeLoader.construct_decimal)


def parse_yaml(text: str, source: str, loader: type[yaml.SafeLoader] = yaml.SafeLoader) -> Any:
    """Parse `text`, or raise a `UserError` that names `source`."""
    try:
        return yaml.load(text, loader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UserError(f"{source}: not valid YAML ({error}); correct it") from None


def _parse_override(assignment: str) -> ConfigDict:
    dotted_key, equals_sign, text = assignment.partition("=")
    if not (dotted_key and equals_sign):
        raise UserError(f"--set {assignment}: expected KEY=VALUE, such as augment.blur=0.2")
    value = parse_yaml(text, f"--set {dotted_key}", _RecipeLoader)
    for key in reversed(dotted_key.split(".")):
        value = {key: value}
    return dict(value)


def read_recipe_file(name: str, overrides: Sequence[str] = ()) -> RecipeFile:
    """Read the built-in recipe or YAML file `name`, and apply `overrides` of the form "KEY=VALUE"."""
    builtins = list_builtin_recipes()
    path = builtins.get(name) or resolve_path(name)
    if not path.is_file():
        raise UserError(f"{name}: no such recipe; pass a YAML file, or one of: {', '.join(builtins)}")
    text = read_text(path)
    raw_config = parse_yaml(text, str(path), _RecipeLoader)
    for line_number, line in enumerate(text.splitlines(), 1):
        if is_mojibake(content := line.partition("#")[0]):
            raise UserError(f"{path}, line {line_number}: {describe_encoding_error(content)}")
    if not isinstance(raw_config, dict):
        raise UserError(f"{path}: a recipe must be a YAML mapping; start with the line 'extends: vietnamese'")
    defaults, user_overrides = (raw_config, {}) if name in builtins else ({}, raw_config)
    if "extends" in raw_config:
        parent = str(raw_config.pop("extends"))
        if parent not in builtins:
            raise UserError(f"{path}: bad value for 'extends': expected one of: {', '.join(builtins)}")
        defaults = merge_configs(read_recipe_file(parent).raw_config, defaults)
    for assignment in overrides:
        user_overrides = merge_configs(user_overrides, _parse_override(assignment))
    return RecipeFile(
        name=path.stem,
        raw_config=merge_configs(defaults, user_overrides),
        user_overrides=user_overrides,
        directory=Path.cwd() if name in builtins else path.parent,
    )
