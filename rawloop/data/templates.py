"""Format strings and row filters over columns. Both are matched as text; nothing in them is ever evaluated."""

import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

from rawloop.errors import UsageError

FIELD = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")
COMPARISONS = {">=": operator.ge, "<=": operator.le, "==": operator.eq, "!=": operator.ne}
COMPARISONS |= {">": operator.gt, "<": operator.lt}


def template_fields(template: str) -> list[str]:
    return [name for name in FIELD.findall(template) if name]


def fill(template: str, texts: Mapping[str, str]) -> str:
    r"""Put each `{column}`'s text in its place. `\n` is a line break, and a line of just one empty column goes."""
    lines = re.findall(r".*\n|.+", template.replace("\\n", "\n"))
    kept = [line for line in lines if not ((only := FIELD.fullmatch(line.strip())) and texts.get(only[1]) == "")]
    return FIELD.sub(lambda match: texts[match[1]] if match[1] else match[0][0], "".join(kept))


def parse_filter(condition: str) -> tuple[str, Callable[[Any, str], bool]]:
    """Turn `label >= 0.5` into the column's name and a test of `(value, where it stands)`."""
    match = re.fullmatch(r"\s*([^<>=!]+?)\s*([<>=!]=|[<>])\s*([^<>=]*?)\s*", condition)
    if not match:
        raise UsageError(f"--row_filter {condition!r}: expected a column, one of {' '.join(COMPARISONS)}, and a value.")
    name, sign, wanted = match[1], match[2], match[3].strip("'\"")

    def passes(value: Any, where: str) -> bool:
        text = str(value).lower() if isinstance(value, bool) else str("" if value is None else value).strip()
        try:
            return COMPARISONS[sign](float(text), float(wanted))
        except ValueError:
            if sign not in ("==", "!="):
                raise UsageError(f"{where}: --row_filter cannot compare {name} {text!r} with {wanted!r}.") from None
            return COMPARISONS[sign](text, wanted)

    return name, passes
