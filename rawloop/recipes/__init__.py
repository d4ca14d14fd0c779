"""Makes `rawloop.recipes` importable from a checkout. A wheel has the top-level `recipes` folder here instead."""

from pathlib import Path

__path__ = [str(Path(__file__).resolve().parents[2] / "recipes")]
