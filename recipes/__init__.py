"""The built-in recipes: YAML files that contain everything specific to a language."""

from pathlib import Path


def list_builtin_recipes() -> dict[str, Path]:
    """Return the path of each built-in recipe, by name."""
    return {path.stem: path for path in sorted(Path(__file__).parent.glob("*.yaml"))}
