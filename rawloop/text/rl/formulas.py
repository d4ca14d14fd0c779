"""Compare two LaTeX formulas with math-verify, leaving out each of its steps that drops a part of one.

Its time limit is a signal, which only a main thread can get. So this file is also a script, which compares formulas in
a process of its own for any thread that asks. It imports nothing of rawloop, and so starts without torch.
"""

import json
import os
import re
import signal
import subprocess
import sys
import threading
from functools import cache, lru_cache
from importlib.util import find_spec
from typing import Any

SECONDS = 5  # a reply can hold an expression that takes for ever
MAX_CHARS = 1000
DIGITS = 400  # math-verify takes a difference with more leading zeros than this for 0
COMMANDS = re.compile(r"\\(?:begin|end)\{\w+\}|\\[a-zA-Z]+|sqrt|(?:arc)?(?:sin|cos|tan)h?")
# The parser would read a word as a product and a time or a date as arithmetic. It drops a base, a prime or dots.
MISREAD = re.compile(
    r"[^\W\d_]{4}|(?<=[A-Za-z]{2})(?<!\bor)(?<!\band) \d|\d:\d\d|\d \d|\A\d+(?:-\d+){2,}\Z|\A\d{4}-\d+\Z"
    r"|(?<![\w^])\d+_|['\"]|\.\."
)
_asking = threading.Lock()


def is_formula(text: str) -> bool:
    """Whether math-verify can be trusted to read this text."""
    if len(text) > MAX_CHARS or not text.isprintable() or "dots" in text or MISREAD.search(COMMANDS.sub("#", text)):
        return False
    return bool(re.search(r"[\d\\^+*=<>!/]|\b[a-zA-Z]\b|\A[a-z]{2}\Z", text))


def same_formula(said: str, right: str) -> bool:
    """Whether both are formulas of the same value. Without math-verify, or once the time is up, they are not."""
    are_words = said.isalpha() and right.isalpha()  # or "on" would be "no"
    degrees_differ = ("°" in said) != ("°" in right)  # the parser ignores that sign
    if are_words or degrees_differ or not (is_formula(said) and is_formula(right) and find_spec("math_verify")):
        return False
    with _asking:
        checker = _checker(os.getpid())
        print(json.dumps([said, right]), file=checker.stdin, flush=True)
        for *asked, is_same in map(json.loads, checker.stdout):
            if asked == [said, right]:  # a caller that was interrupted has left its answer unread
                return is_same
        _checker.cache_clear()
        raise RuntimeError(f"The process that compares formulas has ended with status {checker.wait()}.")


@cache
def _checker(parent: int) -> Any:
    """Start this file as a script. It ends when its parent does, as that closes its input."""
    command, pipe = [sys.executable, "-W", "ignore", __file__], subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, start_new_session=True)


def _are_same(said: str, right: str) -> bool:
    from math_verify import verify
    from math_verify.errors import TimeoutException
    from math_verify.utils import timeout

    # Its errors are raised and dropped here, because its own messages would print the reply as it stands.
    try:
        given, wanted = _parsed(said), _parsed(right)
        if given is None or wanted is None or not _are_comparable(given, wanted):
            return False
        if timeout(SECONDS)(_are_other_numbers)(given, wanted):
            return False
        return verify(wanted, given, numeric_precision=DIGITS, timeout_seconds=SECONDS, raise_on_error=True)
    except (Exception, TimeoutException):
        return False


@lru_cache(maxsize=2**12)
def _parsed(text: str) -> Any:
    """math-verify's own `parse` would settle for a part of the text, and would fold the case of variables."""
    from latex2sympy2_extended.latex2sympy2 import ConversionConfig, NormalizationConfig, latex2sympy
    from math_verify.errors import TimeoutException
    from math_verify.utils import timeout

    # As fractions, decimals are compared exactly and not to six places.
    exact = re.sub(
        r"(\d*)\.(\d+)(?![\d%]| ?[eE][-+]?\d)", lambda n: rf"{{\frac{{{n[1]}{n[2]}}}{{{10 ** len(n[2])}}}}}", text
    )
    try:
        return timeout(SECONDS)(latex2sympy)(
            exact.replace("%", r"\%").replace("°", r"^\circ"),
            is_real=None,  # or all equations without a real solution would be equal
            normalization_config=NormalizationConfig(units=False, malformed_operators=True, boxed="none"),
            conversion_config=ConversionConfig(lowercase_symbols=False),
        )
    except (Exception, TimeoutException):
        return None


def _are_other_numbers(one: Any, other: Any) -> bool:
    """math-verify takes any two numbers that are small enough for equal, so their ratio is looked at first."""
    if not all(getattr(value, "is_number", False) for value in (one, other)):
        return False
    ratio = (one / other).evalf(30)
    return bool(ratio.is_finite and abs(ratio - 1) > 1e-12)


def _are_comparable(one: Any, other: Any) -> bool:
    """Beside a value, math-verify keeps only the right side of an equation. That suits `x = 5`, but not `2x = 5`."""
    from math_verify.grader import is_equation
    from sympy import Tuple
    from sympy.core.function import AppliedUndef

    equations = [*filter(is_equation, (one, other))]
    if len(equations) != 1:
        return all(equation.free_symbols for equation in equations)
    left = equations[0].args[0]
    names = left.args if isinstance(left, Tuple) else [left]
    return all(name.is_Symbol or isinstance(name, AppliedUndef) for name in names)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a scheduler tells every process, and the run finishes its step
    answers, sys.stdout = sys.stdout, sys.stderr  # whatever a library prints is no answer
    for pair in map(json.loads, sys.stdin):
        print(json.dumps([*pair, bool(_are_same(*pair))]), file=answers, flush=True)
