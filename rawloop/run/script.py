"""The code that a run belongs to: its script, and the user's own modules that the script imports."""

import ast
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rawloop.data.cache import short_hash
from rawloop.errors import UsageError
from rawloop.run.released import settings_in
from rawloop.run.settings import RECIPES
from rawloop.version import __version__

# Not the user's own, even where they are run from a clone.
LIBRARIES = ("rawloop", "torch", "torch_xla", "transformers", "peft", "diffusers", "datasets", "bitsandbytes")


def describe_script(path: Path, settings: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return hashes of the script and of the user's modules; None if there is no such script, as in a notebook.

    Those modules are the ones that it imports, or that a `target` among the `settings` names, and all that they import.
    """
    if not path.is_file():
        return None
    code, shipped = _code_hash(path), RECIPES / path.name
    is_shipped = shipped.is_file() and code == _code_hash(shipped)
    described: dict[str, Any] = {
        "code": code,
        "shipped_as": f"{path.name} of rawloop {__version__}" if is_shipped else None,
    }
    modules = _own_modules([*_imported_by(path, ""), *_targets_in(settings)], path.resolve().parent)
    return described | ({"modules": modules} if modules else {})


def is_edited(saved: Path, script: Mapping[str, Any] | None) -> bool:
    before = settings_in(saved).get("script")
    if not before or not script:
        return False
    if before.get("modules", script.get("modules")) != script.get("modules"):  # 0.2 did not record them
        return True
    # Going from one of rawloop's own recipes to another, as an upgrade does, is no edit. Changing one in place is.
    is_upgrade = before["shipped_as"] and script["shipped_as"] and before["shipped_as"] != script["shipped_as"]
    return before["code"] != script["code"] and not is_upgrade


def _own_modules(waiting: list[str], beside: Path) -> dict[str, str]:
    """Imports are read from the source, so one inside a function counts before it has run."""
    standard = Path(sysconfig.get_path("stdlib"))
    folders = [beside, *(Path(entry).resolve() for entry in sys.path), Path.cwd()]
    folders = [one for one in folders if not one.is_relative_to(standard) and not any(one.glob("*.dist-info"))]
    found: dict[str, str] = {}
    while waiting:
        name = waiting.pop()
        if not name or name in found or name.partition(".")[0] in (*LIBRARIES, *sys.stdlib_module_names):
            continue
        waiting.append(parent := name.rpartition(".")[0])
        files = (folder / f"{name.replace('.', '/')}{end}" for folder in folders for end in ("/__init__.py", ".py"))
        if file := next(filter(Path.is_file, files), None):
            found[name] = _code_hash(file)
            waiting += _imported_by(file, name if file.name == "__init__.py" else parent)
    return found


def _imported_by(path: Path, package: str) -> Iterator[str]:
    """Yield whatever the file imports, by its full name. Not all of those are modules."""
    for node in ast.walk(_parsed(path)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = package.rsplit(".", node.level - 1)[0] if node.level else ""
            yield from (".".join(filter(None, [start, node.module, alias.name])) for alias in node.names)


def _targets_in(settings: Mapping[str, Any]) -> Iterator[str]:
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from _targets_in(value)
        elif name in ("target", "_target_") and isinstance(value, str):
            yield value.replace(":", ".")


def _parsed(path: Path) -> ast.Module:
    try:
        return ast.parse(path.read_bytes())
    except SyntaxError as error:
        raise UsageError(f"{path}, line {error.lineno}: this is not valid Python ({error.msg}).") from None


def _code_hash(path: Path) -> str:
    """Return a hash that ignores comments, docstrings and layout."""

    def shape(node: Any) -> Any:
        if isinstance(node, list):
            return [shape(item) for item in node if not (type(item) is ast.Expr and type(item.value) is ast.Constant)]
        if not isinstance(node, ast.AST):
            return ascii(node)
        # Empty fields are left out because each version of Python adds some.
        return [type(node).__name__, {name: shape(v) for name, v in ast.iter_fields(node) if v not in (None, [])}]

    return short_hash(shape(_parsed(path)))
