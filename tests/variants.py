"""Leave the exhaustive variants of a test to `pytest -m sweep`."""

import pytest


def swept(*values):
    """Return one case for `parametrize` that only the sweep runs."""
    return pytest.param(*values, marks=pytest.mark.sweep)


def usually(names, usual):
    """Return all the names as cases, of which only the `usual` ones run outside the sweep."""
    assert set(usual) <= set(names)
    return [name if name in usual else swept(name) for name in names]
