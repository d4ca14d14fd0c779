"""Find the final answer in a reply or in a row, and say whether two answers have the same value.

Numbers, fractions and choice letters are compared here. Anything symbolic goes to math-verify.
"""

import re
import unicodedata
from collections.abc import Mapping
from fractions import Fraction
from functools import lru_cache
from importlib.util import find_spec
from typing import Any

from rawloop.errors import UsageError, import_extra

SECONDS_FOR_ALGEBRA = 5  # a reply can hold an expression that takes for ever
DECIMAL = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?(?:[eE][-+]?\d{1,3}(?!\d))?|(?<![\w.])\.\d+"
NUMBER = re.compile(
    r"(?P<minus>(?<![0-9A-Za-z)])-[$€£]?)?(?:(?P<whole>\d+) (?=\d+/\d))?"
    rf"(?P<top>{DECIMAL})(?: ?/ ?(?P<bottom>-?(?:{DECIMAL})))?"
)
# A number beside one of these is only part of an expression, as in x^2, √2 and 2π.
BINDS_NEXT, BINDS_PREVIOUS = r"(?:[\^_√/]|sqrt|\\[a-z]+|\})[{(\s]*\Z", r"[\^π√]|/\\|\s*\\(?:pi|sqrt)|[xyzi]\b|\}\{"
# Neither a name before a number nor a unit after it changes its value.
UNIT = r" ?[%°]| ?(?:(?!pi\b)[A-Za-z]{2,}|(?<= )[mgsLh])(?:[ /][A-Za-z]+){0,2}(?:\^\d)?| ?[^\x00-\x7fπ√]+"
FRAMED = re.compile(rf"(?:[a-zA-Z] ?= ?)?[$€£]?{NUMBER.pattern}(?:{UNIT})?")
MATH = re.compile(r"\$\$?([^$\n]*[\\^][^$\n]*)\$|\\[(\[](.+?)\\[)\]]", re.DOTALL)
LETTER = re.compile(r"\(?([A-Ja-j])\)?|\(?([A-J])[).:] .*")


def final_answer(text: str) -> str:
    r"""Return what is in the last `\boxed{}`, or follows `####`, or stands in `<answer>` tags; else the whole text.

    Whatever precedes `</think>` is reasoning, and is no part of the answer.
    """
    text = text.rpartition("</think>")[2]
    if boxes := list(re.finditer(r"\\(?:boxed|fbox)\s*\{", text)):
        depth, start = 1, boxes[-1].end()
        for brace in re.finditer(r"(?<!\\)[{}]", text[start:]):
            if not (depth := depth + (1 if brace[0] == "{" else -1)):
                return rf"\boxed{{{text[start : start + brace.start()]}}}"
        return ""  # the reply was cut inside its box
    # Markdown's headings begin with #### too, so only a last line counts, or one that holds just a value.
    lines = re.findall(r"####[ \t]*(\S.*)", text)
    if marked := [line for line in lines if _exact(line) is not None or text.rstrip().endswith(line.rstrip())]:
        return marked[-1].strip()
    return (re.findall(r"<answer>(.*?)</answer>", text, re.DOTALL) or [text])[-1].strip()


def right_answer(row: Mapping[str, Any]) -> str:
    """Return the final answer in a row's `answer`, `solution` or `reward_model.ground_truth`, or raise an error."""
    row = {name.lower(): value for name, value in row.items()}
    nested = row.get("reward_model")
    truth = nested.get("ground_truth") if isinstance(nested, Mapping) else None
    values = [row.get("answer"), row.get("solution"), truth]
    value = next((value for value in values if value is not None and str(value).strip()), None)
    if value is None:
        raise UsageError(
            "The reward function needs a field named answer, solution or reward_model.ground_truth. Edit `reward` in "
            "the recipe to suit your data."
        )
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    answer = final_answer(str(value)) if isinstance(value, str | int | float) else ""
    if read_answer(answer) is None:
        raise UsageError(
            f"The answer {str(value)[-60:]!r} is neither a number, a choice letter nor a formula. Mend the row, or "
            "edit `reward` in the recipe to suit your data."
        )
    return answer


def same_value(said: str, right: str) -> bool:
    """Whether a reply's final answer has the value of the right one. In prose, the last number or letter counts."""
    wanted = read_answer(right)
    if isinstance(wanted, str):
        return wanted == (_exact(said) or _last_letter(said))
    if isinstance(wanted, Fraction):
        value = _exact(said)
        value = _last_number(said) if value is None and not said.startswith(r"\boxed") else value
        if isinstance(value, Fraction):  # a row may hold 1/3 as a float
            return value == wanted or (wanted.denominator > 1 and abs(value - wanted) < abs(wanted) / 10**12)
        if not (re.search(r"[\\^]", said) and find_spec("math_verify")):
            return False
        wanted = _formula(str(wanted))
    if wanted is None or not said:
        return False
    from math_verify import verify

    return verify(wanted, _formula(said), timeout_seconds=SECONDS_FOR_ALGEBRA)


@lru_cache(maxsize=2**16)
def read_answer(answer: str) -> Fraction | str | list[Any] | None:
    """Return a right answer as a number, a capital letter or a parsed formula; None if it is none of them."""
    if (value := _exact(answer)) is not None:
        return value
    if not answer.startswith(r"\boxed") and (_is_prose(answer) or re.search(r"\d[^=a-z]*=[-\s\d.,/]+\Z", answer)):
        if (value := _last_number(answer)) is not None:
            return value
        if not MATH.search(answer):
            return _last_letter(answer)
    if not re.search(r"[\d\\^+*=π√]", answer.removeprefix(r"\boxed")):
        return None
    import_extra("math_verify", f"The symbolic answer {answer[-60:]!r}", install="math-verify")
    return _formula(answer) or None


def _plain(text: str) -> str:
    """Spell numbers in one way, without the LaTeX and Markdown that only decorate them."""
    text = re.sub("[¼-¾⅐-⅞]", r" \g<0>", re.sub("[²³¹⁰⁴-⁹]+", r"^\g<0>", text))
    text = unicodedata.normalize("NFKC", text).translate(str.maketrans("−–⁄", "--/"))
    text = re.sub(r"(?<=\d)(?:\{,\}|,\\!|\\,)(?=\d{3})", ",", text)
    text = re.sub(r"\\(?:boxed|text|textbf|mathrm|mathbf|mbox)\s*\{([^{}]*)\}", r" \1", text)
    text = re.sub(r"\\[dt]?frac\s*(?:\{(-?[\d.,]+)\}|(\d))\s*(?:\{(-?[\d.,]+)\}|(\d))", r" \1\2/\3\4", text)
    text = re.sub(r"\^\{?\\circ\}?", "°", re.sub(r"\\([$%])|\*\*|\\[ ,;!]", r"\1", text))
    return re.sub(r"(?<![\w)] )(?<![\w)])- (?=\d+/)", "-", re.sub(r"[ \t]+", " ", text))


def _exact(answer: str) -> Fraction | str | None:
    """Return the value of an answer that is just one number or one choice letter."""
    if answer.startswith(r"\boxed{"):
        answer = answer[len(r"\boxed{") : -1]
    answer = _plain(answer).strip().removesuffix(".").removeprefix(r"\(").removesuffix(r"\)").strip("$ ")
    if letter := LETTER.fullmatch(answer):
        return (letter[1] or letter[2]).upper()
    return _value(number) if len(answer) < 1000 and (number := FRAMED.fullmatch(answer)) else None


def _value(number: re.Match[str]) -> Fraction | None:
    if len(number[0]) > 1000:
        return None
    parts = number["whole"] or "0", number["top"], number["bottom"] or "1"
    whole, top, bottom = (Fraction(part.replace(",", "")) for part in parts)
    return (whole + top / bottom) * (-1 if number["minus"] else 1) if bottom else None


def _last_number(text: str) -> Fraction | None:
    text = _plain(text)
    if not (numbers := list(NUMBER.finditer(text))):
        return None
    before, after = text[: numbers[-1].start()][-40:], text[numbers[-1].end() :]
    is_relation = re.search(r"\\(?:approx|to|rightarrow)\s*\Z", before)
    is_bound = (re.search(BINDS_NEXT, before) and not is_relation) or re.match(BINDS_PREVIOUS, after)
    return None if is_bound else _value(numbers[-1])


def _last_letter(text: str) -> str | None:
    text = _plain(text)
    no_word = r"(?![AI] (?!is\b)[a-z]|I['’])"  # "A" and "I" are words too
    stated = re.findall(rf"(?i:answer)(?: is)?\W{{1,4}}{no_word}([A-J]|[a-j](?! \w))\b", text)
    letters = stated or re.findall(rf"(?<![\w'’]){no_word}([A-J])\b", text)
    return letters[-1].upper() if letters else None


def _is_prose(text: str) -> bool:
    outside_math = re.sub(r"\\[a-z]+(?:\{[^{}]*\})?", "", MATH.sub("", text))
    words = r"\b(?!(?:sin|cos|tan|log|ln|sqrt|pi|or|and)\b)[^\W\d_]{2,}\b(?! ?[-+*^])|[\u3040-\ud7ff]"
    return len(re.findall(words, outside_math)) > 1


def _formula(answer: str) -> list[Any]:
    from math_verify import parse

    text = answer if _is_prose(answer) or "$" in answer else f"${answer}$"  # it finds LaTeX only between dollar signs
    return parse(text, fallback_mode="no_fallback", parsing_timeout=SECONDS_FOR_ALGEBRA)
