"""Imports point one way, each recipe holds its own arithmetic, and each test file stands alone."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
# Each level may import those after it, and its own.
LEVELS = [
    {"command", "text", "vision", "video", "samples"},
    {"run"},
    {"sampling", "export"},
    {"models", "data"},
    {"checkpoint", "lomo"},
]


def names_imported_by(path):
    nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
    names = [f"{node.module}.{alias.name}" for node in nodes if type(node) is ast.ImportFrom for alias in node.names]
    return names + [alias.name for node in nodes if type(node) is ast.Import for alias in node.names]


def packages_imported_by(path):
    parts = {name.split(".")[1] for name in names_imported_by(path) if name.startswith("rawloop.")}
    return {part for part in parts if (ROOT / "rawloop" / part).is_dir()}


def test_imports_point_one_way_and_the_core_stands_alone():
    for path in ROOT.glob("rawloop/**/*.py"):
        package = path.relative_to(ROOT / "rawloop").parts[0]
        level = next((at for at, packages in enumerate(LEVELS) if package in packages), len(LEVELS))
        allowed = LEVELS[-1] if package == "__init__.py" else set().union(*LEVELS[level:])
        assert packages_imported_by(path) <= allowed - ({"models"} if package == "data" else set()), path


@pytest.mark.parametrize("path", sorted(ROOT.glob("recipes/[a-z]*.py")), ids=lambda path: path.name)
def test_a_recipe_writes_out_its_own_loss_update_and_collective(path):
    text = path.read_text(encoding="utf-8")
    assert "recipes" not in packages_imported_by(path)
    if path.name != "generate.py":
        assert "Loss(nn.Module)" in text or "def contrast(" in text  # embed.py's loss spans all ranks
        assert any(step in text for step in (".step()", "step_if("))
        assert "dist.all_reduce(" in text or path.name == "xla_finetune.py"


def test_no_test_file_is_imported():
    """What several of them need belongs in a helper module, or in conftest.py if it is a fixture."""
    for path in ROOT.glob("tests/*.py"):
        assert not [name for name in names_imported_by(path) if name.startswith("test_")], path
