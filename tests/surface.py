"""What a user's program can depend on: the helpers, all that a copied recipe imports, flags, aliases and presets.

surface.json holds the surface of the last release, which must keep working, and what today's has beyond it.

python tests/surface.py            # pin what is new, and rewrite docs/names.md
python tests/surface.py --release  # today's surface becomes the last release's, and older names lapse
"""

import ast
import dataclasses
import importlib
import inspect
import json
import re
import sys
from functools import cache
from itertools import groupby
from pathlib import Path

import rawloop
from rawloop import run, text
from rawloop.command.main import recipe_files
from rawloop.run.settings import CONFIG_FLAGS, presets
from rawloop.run.spellings import ALIASES

PINNED = Path(__file__).with_name("surface.json")
PAGE = PINNED.parents[1] / "docs" / "names.md"
# Recipes are handed these without importing them.
RETURNED = (
    "rawloop.data.cache.Ragged",
    "rawloop.video.batches.Draw",
    "rawloop.loss.Head",
)
# No recipe imports these.
IN_THE_DOCS = (
    "rawloop.data.records.Source",
    *(f"rawloop.data.prepare.{n}" for n in ("text_rows", "token_rows", "hold_out")),
)
RELEASED, NEW = "last release", "new since"


def names_used_by(script):
    tree, names = ast.parse(script.read_text(encoding="utf-8")), {}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("rawloop"):
            names |= {alias.name: f"{node.module}.{alias.name}" for alias in node.names}
    modules = {name: path for name, path in names.items() if inspect.ismodule(resolve(path))}
    attributes = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    used = [f"{modules[node.value.id]}.{node.attr}" for node in attributes if getattr(node.value, "id", "") in modules]
    return [path for name, path in names.items() if name not in modules] + used


def resolve(path):
    try:
        return importlib.import_module(path)
    except ModuleNotFoundError:
        owner, _, name = path.rpartition(".")
        return getattr(resolve(owner), name)


def parameters(function):
    """One fact for each way of calling it: a position or a keyword, and whether it may be left out."""
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            yield f"{place}:{parameter.name}" if parameter.kind == parameter.POSITIONAL_OR_KEYWORD else parameter.name
            if parameter.default is not parameter.empty:
                yield f"{parameter.name}={getattr(parameter.default, '__name__', parameter.default)!r}"
        else:
            yield "*" if parameter.kind == parameter.VAR_POSITIONAL else "**"


def required(function):
    variable = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    return [
        p.name
        for p in inspect.signature(function).parameters.values()
        if p.default is p.empty and p.kind not in variable
    ]


def flags(settings_class):
    return [f"{field.name}={field.default!r}" for field in dataclasses.fields(settings_class)]


def attributes(kind):
    """Return the properties of a class, and what its methods set on `self`."""
    nodes = ast.walk(ast.parse(inspect.getsource(kind)))
    stored = [node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)]
    names = {node.attr for node in stored if getattr(node.value, "id", "") == "self"}
    return names | {name for name, item in vars(kind).items() if isinstance(item, property)}


@cache
def attributes_in_recipes():
    trees = (ast.parse(script.read_text(encoding="utf-8")) for script in recipe_files().values())
    return {node.attr for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Attribute)}


def describe(path, pinned=()):
    """Return the facts about one name, by name: a class has an entry for each public method too."""
    value = resolve(path)
    if dataclasses.is_dataclass(value) and path.endswith("Flags"):
        return {path: flags(value)}
    if inspect.isclass(value):
        ours = [kind for kind in value.__mro__ if kind.__module__.startswith("rawloop")]
        methods = {name for kind in ours for name, item in vars(kind).items() if inspect.isfunction(item)}
        public = sorted(name for name in methods if name == "__init__" or name[0] != "_")
        read = set().union(*map(attributes, ours)) & {*attributes_in_recipes(), *pinned}
        return {path: sorted(read)} | {f"{path}.{name}": [*parameters(getattr(value, name))] for name in public}
    return {path: [*parameters(value)] if inspect.isfunction(value) else []}


def recipe_flags():
    found = {}
    for name in recipe_files():
        module = importlib.import_module(f"rawloop.recipes.{name}")
        if name == "xla_finetune":
            found |= {f"flags of {name} {task}": flags(module.parse_args(["--task", task])) for task in module.TASKS}
        else:
            found[f"flags of {name}"] = flags(module.Args)
    return found


def offered():
    paths = {f"{module.__name__}.{name}" for module in (rawloop, run, text) for name in module.__all__}
    return paths | set(IN_THE_DOCS) | {path for script in recipe_files().values() for path in names_used_by(script)}


def summary(path):
    """Return the first paragraph of a name's docstring, or the comment after a constant."""
    value, (owner, _, name) = resolve(path), path.rpartition(".")
    if inspect.isfunction(value) or (inspect.isclass(value) and value.__module__.startswith("rawloop")):
        first = " ".join((value.__doc__ or "").partition("\n\n")[0].split())
        return "" if first.startswith(f"{name}(") else first  # a dataclass makes one up
    source = Path(resolve(owner).__file__)
    files = source.parent.glob("*.py") if source.name == "__init__.py" else [source]
    found = re.search(rf"^{name} = .*  # (.)(.*)", "".join(file.read_text(encoding="utf-8") for file in files), re.M)
    return f"{found[1].upper()}{found[2]}." if found else ""


def names_page():
    """Return docs/names.md: its own introduction, and then a table for each module."""
    page = PAGE.read_text(encoding="utf-8").partition("\n## ")[0]
    paths = sorted((path.rpartition(".")[::2] for path in offered()), key=lambda pair: (pair[0], pair[1].lower()))
    for module, names in groupby(paths, lambda pair: pair[0]):
        page += f"\n## {module}\n\n| Name | What it is |\n|---|---|\n"
        page += "".join(f"| `{name}` | {summary(f'{module}.{name}')} |\n" for _, name in names)
    return page


def current(pinned):
    """Describe what is offered now, and what has become of the `pinned` names."""
    paths = {*RETURNED, *offered(), *(name for name in pinned if name.startswith("rawloop."))}
    facts = {name: items for path in sorted(paths) for name, items in describe(path, pinned.get(path, ())).items()}
    # A recipe's flags already include those of its bases.
    facts = {name: [] if name.endswith("Flags") else items for name, items in facts.items()}
    spellings = [*(f"{alias}:{name}" for alias, name in ALIASES.items()), *CONFIG_FLAGS]
    return (
        facts | recipe_flags() | {"all helpers": rawloop.__all__, "all aliases": spellings, "all presets": [*presets()]}
    )


def beyond(surface, other):
    """Return the names and the facts that `surface` has and `other` lacks."""
    more = {name: [fact for fact in facts if fact not in other.get(name, ())] for name, facts in surface.items()}
    return {name: facts for name, facts in more.items() if facts or name not in other}


def read_pinned():
    return json.loads(PINNED.read_text(encoding="utf-8"))


def write_pinned(sections):
    """Give each name one line, so that a diff shows which have changed."""
    texts = []
    for title, names in sections.items():
        lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(names[name])}" for name in sorted(names))
        texts.append(f"{json.dumps(title)}: {{\n{lines}\n}}")
    PINNED.write_text("{\n" + ",\n".join(texts) + "\n}\n", encoding="utf-8")


if __name__ == "__main__":
    today = current({})
    released = today if "--release" in sys.argv else read_pinned()[RELEASED]
    write_pinned({RELEASED: released, NEW: beyond(today, released)})
    PAGE.write_text(names_page(), encoding="utf-8")
