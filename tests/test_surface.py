"""Nothing that the last release offered may go, unless the changelog gives a step to take: see surface.py."""

import inspect

import surface

PINNED = surface.read_pinned()
RELEASED = PINNED[surface.RELEASED]


def test_no_name_argument_flag_or_default_has_gone():
    assert not surface.beyond(RELEASED, surface.current(RELEASED))


def test_no_function_has_gained_a_required_argument():
    for name, facts in RELEASED.items():
        if name.startswith("rawloop.") and inspect.isfunction(function := surface.resolve(name)):
            assert set(surface.required(function)) <= {fact.split(":")[-1] for fact in facts}, name


def test_just_what_is_new_is_pinned_as_new():
    assert surface.beyond(surface.current({}), RELEASED) == PINNED[surface.NEW], "run tests/surface.py"


def test_the_docs_describe_every_public_name():
    assert not [path for path in surface.offered() if not surface.summary(path)]
    assert surface.PAGE.read_text(encoding="utf-8") == surface.names_page(), "run tests/surface.py"
