"""Edit a copy of a recipe by its syntax tree, so that a test does not depend on its layout or on its calls' arguments.

An edit names a call, such as "seed_step" or "log.record_step", which must occur exactly once in the function `within`.
"""

import ast
import re


def edited(script, folder, *edits):
    """Return a copy of the script in `folder`, with each edit made in turn."""
    tree = ast.parse(script.read_text(encoding="utf-8"))
    for edit in edits:
        edit(tree)
    copy = folder / script.name
    copy.write_text(ast.unparse(ast.fix_missing_locations(tree)), encoding="utf-8")
    return copy


def prelude(code):
    """Run `code` once all is defined, before the script starts."""

    def edit(tree):
        tree.body[-1:-1] = ast.parse(code).body

    return edit


def before(call, code, within="main"):
    """Run `code` before the statement that makes this call."""
    return lambda tree: _insert(tree, call, code, within, 0)


def after(call, code, within="main"):
    return lambda tree: _insert(tree, call, code, within, 1)


def append_to(name, code):
    """Add `code` at the end of a class or a function."""
    return lambda tree: _definition(tree, name).body.extend(ast.parse(code).body)


def wrap(call, template, within="main"):
    """Replace the call with `template`, in which `{}` is the call itself."""

    def edit(tree):
        node = _call(tree, call, within)
        _become(node, _expression(template.format(ast.unparse(node))))

    return edit


def arguments(call, changes, within="main"):
    """Set arguments of the call, by position or by keyword. In the new value, `{}` is the old one."""

    def edit(tree):
        node = _call(tree, call, within)
        given = dict(enumerate(node.args)) | {keyword.arg: keyword.value for keyword in node.keywords}
        for place, template in changes.items():
            if place in given:
                _become(given[place], _expression(template.format(f"({ast.unparse(given[place])})")))
            else:
                node.keywords.append(ast.keyword(place, _expression(template)))

    return edit


def documented_changes(section):
    """Return the text before and after each diff in a section of the docs."""
    return [
        tuple("".join(line[1:] for line in diff.splitlines(True) if line[0] != sign) for sign in "+-")
        for diff in re.findall(r"```diff\n(.*?)```", section, re.DOTALL)
    ]


def with_diffs(text, section):
    """Apply the diffs of a section of the docs. They are text, because a reader applies them to the text."""
    for old, new in documented_changes(section):
        assert old in text, old
        text = text.replace(old, new)
    return text


def _only(nodes, name):
    assert len(nodes) == 1, f"{len(nodes)} places match {name}"
    return nodes[0]


def _definition(tree, name):
    kinds = ast.FunctionDef | ast.ClassDef
    return _only([node for node in ast.walk(tree) if isinstance(node, kinds) and node.name == name], name)


def _call(tree, name, within):
    """`name` may end with the first arguments, as "log.evaluation(done" does."""
    ending, _, start = name.partition("(")
    calls = [node for node in ast.walk(_definition(tree, within)) if isinstance(node, ast.Call)]
    named = [node for node in calls if f".{ast.unparse(node.func)}".endswith(f".{ending}")]
    return _only([node for node in named if ", ".join(map(ast.unparse, node.args)).startswith(start)], name)


def _insert(tree, call, code, within, offset):
    node = _call(tree, call, within)
    bodies = [part.body for part in ast.walk(tree) if isinstance(getattr(part, "body", None), list)]
    places = [(body, at) for body in bodies for at, statement in enumerate(body) if node in ast.walk(statement)]
    body, at = places[-1]  # the walk goes outside in, so this is the innermost statement
    body[at + offset : at + offset] = ast.parse(code).body


def _expression(text):
    return ast.parse(text, mode="eval").body


def _become(node, other):
    node.__class__, node.__dict__ = type(other), other.__dict__
