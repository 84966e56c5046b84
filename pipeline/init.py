"""Writes a commented recipe file that extends a built-in recipe."""

import json
import shlex
import sys
from collections.abc import Sequence

from handwriting.utils.cli import Parser, get_command_name, parse_local_path, run_command
from handwriting.utils.errors import UserError
from handwriting.utils.storage import create_writable_directory, write_atomically
from handwriting.utils.templating import render_template
from pipeline.recipe import load_recipe
from recipes import list_builtin_recipes

_COMMENT_COLUMN = 36


def init(arguments: Sequence[str]) -> None:
    """Run the command."""
    parser = Parser("pipeline.init", __doc__)
    parser.add_argument("--recipe", choices=list_builtin_recipes(), required=True, help="the built-in recipe to extend")
    parser.add_argument(
        "--out", type=parse_local_path, default="recipe.yaml", metavar="FILE", help="default: %(default)s"
    )
    options = parser.parse_args(arguments)
    if options.out.exists():
        raise UserError(f"{options.out}: already exists; choose another --out")
    defaults = load_recipe(options.recipe).model_dump(mode="json")

    def format_default(dotted_key: str) -> str:
        value = defaults
        for key in dotted_key.split("."):
            value = value[key]
        return f"{key}: {json.dumps(value, ensure_ascii=False)}".ljust(_COMMENT_COLUMN)

    context = {"name": options.recipe, "format_default": format_default, "generators": defaults["generators"]}
    create_writable_directory(options.out.parent)
    write_atomically(options.out, render_template("pipeline", "templates/starter.yaml.jinja", **context) + "\n")
    print(f"The recipe is in {options.out}. To preview its samples:")
    print(f"  {get_command_name('pipeline.preview')} --recipe {shlex.quote(str(options.out))}")


if __name__ == "__main__":
    sys.exit(run_command(init))
