"""rawloop list                                  the recipes and presets
rawloop copy NAME [DIR]                       put one in DIR, to edit
rawloop check [--only CHECK] SCRIPT [flags]   test a recipe, or your copy of one, on your model and data
rawloop plot RUN [RUN ...] [--output FILE]    compare runs: their settings, results and curves"""

import argparse
import ast
import sys
from pathlib import Path

from rawloop.command.check import CHECKS, check_script
from rawloop.command.plot import plot_runs
from rawloop.errors import UsageError, printable, suggest
from rawloop.run.settings import RECIPES, presets


def recipe_files() -> dict[str, Path]:
    return {path.stem: path for path in sorted(RECIPES.glob("[!_]*.py"))}


def list_recipes() -> None:
    print("Recipes (torchrun -m rawloop.recipes.NAME):")
    for name, path in recipe_files().items():
        summary = ast.get_docstring(ast.parse(path.read_text(encoding="utf-8"))) or ""
        print(f"  {name:18} {summary.splitlines()[0]}")
    print("\nPresets (--config NAME):")
    for name, path in presets().items():
        print(f"  {name:18} {path.read_text(encoding='utf-8').splitlines()[0].lstrip('# ')}")


def copy_recipe(name: str, folder: Path) -> None:
    available = recipe_files() | presets()
    source = available.get(name.removesuffix(".py").removesuffix(".yaml"))
    if source is None:
        raise UsageError(
            f"There is no recipe or preset named {name}.{suggest(name, available) or ' See rawloop list.'}"
        )
    target = folder.expanduser() / source.name
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("xb") as file:
            file.write(source.read_bytes())
    except OSError as error:
        raise UsageError(f"Cannot write {error.filename or target}: {error.strerror}. Nothing was changed.") from None
    print(f"Wrote {target}")


def find_script(name: str) -> Path:
    script = Path(name) if Path(name).is_file() else recipe_files().get(name)
    if script is None:
        raise UsageError(f"There is no file or recipe named {name}.{suggest(Path(name).stem, recipe_files())}")
    return script.resolve()


def main() -> int:
    parser = argparse.ArgumentParser("rawloop", description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("list")
    copy = commands.add_parser("copy")
    copy.add_argument("name")
    copy.add_argument("dir", nargs="?", type=Path, default=Path())
    check = commands.add_parser("check", allow_abbrev=False)
    check.add_argument("--only", action="append", choices=list(CHECKS), help="run only this check; may be repeated")
    check.add_argument("script", help="a file, or a recipe's name")
    check.add_argument("flags", nargs=argparse.REMAINDER, help="passed to the script")
    plot = commands.add_parser("plot")
    plot.add_argument("runs", nargs="+", type=Path, help="the folders of runs")
    plot.add_argument("--output", type=Path, help="by default curves.png, or with a number if that exists")
    args = parser.parse_args()
    try:
        if args.command == "check":
            return 0 if check_script(find_script(args.script), args.flags, args.only or list(CHECKS)) else 1
        if args.command == "copy":
            copy_recipe(args.name, args.dir)
        elif args.command == "plot":
            print(f"Wrote {plot_runs(args.runs, args.output)}")
        else:
            list_recipes()
    except UsageError as error:
        print(printable(f"error: {error}"), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0
