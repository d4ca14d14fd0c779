"""Imports point one way, and each recipe holds its own arithmetic."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
TASK_PARTS = {"data", "run", "samples", "text", "video", "vision"}
MAY_IMPORT = {"": {"lomo"}, "lomo": set(), "data": set(), "run": {"data"}, "command": {"run", "data"}, "recipes": set()}


def packages_imported_by(path):
    nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
    names = [f"{node.module}.{alias.name}" for node in nodes if type(node) is ast.ImportFrom for alias in node.names]
    names += [alias.name for node in nodes if type(node) is ast.Import for alias in node.names]
    parts = {name.split(".")[1] for name in names if name.startswith("rawloop.")}
    return {part for part in parts if (ROOT / "rawloop" / part).is_dir()}


def test_the_library_imports_neither_recipes_nor_its_adapters_and_the_core_stands_alone():
    for path in ROOT.glob("rawloop/**/*.py"):
        package = "" if path.parent.name == "rawloop" else path.parent.name
        assert packages_imported_by(path) - {package} <= MAY_IMPORT.get(package, TASK_PARTS), path


@pytest.mark.parametrize("path", sorted(ROOT.glob("recipes/[a-z]*.py")), ids=lambda path: path.name)
def test_a_recipe_uses_no_adapter_and_writes_its_own_loss_and_optimizer(path):
    text = path.read_text(encoding="utf-8")
    assert packages_imported_by(path) <= TASK_PARTS
    if path.name != "generate.py":
        assert "Loss(nn.Module)" in text and ("torch.optim.AdamW" in text or "rl.Lomo" in text)
