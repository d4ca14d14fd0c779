"""Nothing that a release offered may go: see surface.py."""

import inspect
import json

import pytest
import surface

PINNED = json.loads(surface.PINNED.read_text(encoding="utf-8"))
NAMES = [name for name in PINNED if name.startswith("rawloop.")]


@pytest.fixture(scope="module")
def current():
    return surface.current(PINNED)


def test_no_name_argument_flag_or_default_has_gone(current):
    gone = {name: sorted(set(facts) - set(current[name])) for name, facts in PINNED.items()}
    assert not {name: facts for name, facts in gone.items() if facts}


def test_no_function_has_gained_a_required_argument():
    for name in NAMES:
        if inspect.isfunction(function := surface.resolve(name)):
            assert set(surface.required(function)) <= {fact.split(":")[-1] for fact in PINNED[name]}, name


def test_all_that_is_offered_is_pinned(current):
    new = {name: sorted(set(facts) - set(PINNED.get(name, ()))) for name, facts in current.items()}
    assert not {name: facts for name, facts in new.items() if facts or name not in PINNED}, "run tests/surface.py"


def test_the_docs_describe_every_public_name():
    assert not [path for path in surface.offered() if not surface.summary(path)]
    assert surface.PAGE.read_text(encoding="utf-8") == surface.names_page(), "run tests/surface.py"
