"""Find the final answer in a reply or in a row, and say whether two answers have the same value. In doubt, no."""

import math
import re
import unicodedata
from collections.abc import Mapping
from typing import Any

from rawloop.errors import UsageError, import_extra
from rawloop.text.chat.reasoning import without_reasoning
from rawloop.text.rl import quantities
from rawloop.text.rl.formulas import COMMANDS, is_formula, same_formula

MAX_WORDS = 20  # an answer field with more holds a worked solution
WORD = re.compile(r"[^\W\d_]{3,}|[\u3040-\ud7ff]")
MATH = r"\$\$?([^$]+)\$\$?|\\[(\[]((?:(?!\\[()\[\]]).)+)\\[)\]]"
CHOICE = re.compile(r"\(?([A-Ja-j])\)?|\(?([A-J])[).:] (?!.*\b(?:[A-J][).]|or\b|[B-H]\b)).*")
SYMBOLS = {"−": "-", "–": "-", "⁄": "/", "×": r"\times ", "·": r"\cdot ", "π": r"\pi ", "∞": r"\infty "}
UPRIGHT = r"\\(?:boxed|text(?:bf|rm|normal)?|mathrm|mathbf|mbox) ?\{ ?([^{}]*?) ?\}"
LATEX = (  # each pattern with its plain spelling, in the order in which they apply
    (r"(?<=\d)(?:\{,\}|,\\! ?|\\,)(?=\d{3})", ","),
    (r"(?<!\\)\\[ ,;!]|\\(?:left|right|displaystyle|q?quad)(?![a-zA-Z])|(?<=.)~", " "),
    # Upright text after a number is its unit, and brackets keep it apart from a variable.
    (rf"(?<=[\d}}]) *(?!\\boxed){UPRIGHT}(?=(?:\^\{{?\d\}}?)?[.$ ]*\Z)", r" (\1)"),
    (UPRIGHT, r" \1 "),
    (r"\\[dt]frac", r"\\frac"),
    (r"\^ ?(?:\{\\circ\}|\\circ)", "°"),
    (r"\\([$%])", r"\1"),
    (r"([\^_])\{(\w)\}", r"\1\2"),
    (r"√(\d+|[a-z])", r"\\sqrt{\1}"),
    (" +", " "),
)


class NoAnswer(UsageError):
    """A row has no answer that a reply could be paid for."""


class _Marked(str):
    """An answer that its text marked as one. All of it counts, whereas prose is searched for a number."""


def final_answer(text: str) -> str:
    r"""Return what is in the last `\boxed{}`, or follows `####`, or stands in `<answer>` tags; else the whole text.

    Reasoning is no part of it, so a reply that is cut inside its thought has an empty answer.
    """
    text = without_reasoning(text)
    marked = _marked(text)
    return text.strip() if marked is None else _Marked(marked.strip())


def right_answer(row: Mapping[str, Any]) -> str:
    """Return a row's `final_answer`, `answer` or `reward_model.ground_truth`, or what its `solution` marks as that.

    It raises an error if there is none, or if a reply that gave this very answer would not be paid.
    """
    row = {name.lower(): value for name, value in row.items()}
    nested = row.get("reward_model")
    row["reward_model.ground_truth"] = nested.get("ground_truth") if isinstance(nested, Mapping) else None
    names = "final_answer", "answer", "reward_model.ground_truth", "solution"
    given = {name: row[name] for name in names if row.get(name) not in (None, "", [])}
    if not given:
        raise NoAnswer(
            "The reward function needs a field named answer, final_answer, solution or reward_model.ground_truth."
        )
    answers = (_answer_in(value, is_solution=name == "solution") for name, value in given.items())
    if not (answer := next(filter(None, answers), "")):
        name, value = next(iter(given.items()))
        raise NoAnswer(rf"The {name} {str(value)[-60:]!r} is not one answer, and marks none with \boxed{{}} or ####.")
    if not same_value(final_answer(rf"\boxed{{{answer}}}"), answer):
        raise NoAnswer(f"The answer {answer[-60:]!r} would not be paid even to a reply that gave it.")
    plain, is_math = _plain(answer)
    is_text = plain.isalpha() or CHOICE.fullmatch(plain) or _has_words(plain)
    if is_formula(plain) and not (is_text or quantities.quantity(plain, is_math=is_math)):
        import_extra("math_verify", f"The symbolic answer {answer[-60:]!r}", install="math-verify")
    return answer


def same_value(said: str, right: str) -> bool:
    """Whether a reply's final answer has the value of the right one. In prose, the last number or letter counts."""
    is_marked = isinstance(said, _Marked)
    (given, said_in_math), (wanted, right_in_math) = _plain(said), _plain(right)
    if not given or not wanted:
        return False
    if _spelling(given) == _spelling(wanted):
        return True
    is_prose = not (is_marked or said_in_math)

    if (choice := CHOICE.fullmatch(wanted)) and (its := CHOICE.fullmatch(given)):
        # The words after two letters could differ, as in "A. Smith" and "A. Jones".
        return bool(choice[1] or its[1]) and (choice[1] or choice[2]).upper() == (its[1] or its[2]).upper()
    if choice and is_prose and WORD.search(given):
        return (choice[1] or choice[2]).upper() == _last_letter(given)

    if number := quantities.quantity(wanted, is_math=right_in_math):
        found = quantities.quantity(given, is_math=not is_prose)
        if found := found or (quantities.last_quantity(given) if is_prose else None):
            return quantities.are_equal(found, number)
        if is_prose and not re.search(r"[\\^]", given):
            return False
        wanted = f"{number.name}={number.value}" if number.name else str(number.value)
    if is_prose and (ending := re.search(rf"(?:{MATH})\.?\Z", said.strip()[-1000:], re.DOTALL)):
        return _stands_alone(said.strip()[: -len(ending[0])]) and same_value(_Marked(ending[1] or ending[2]), right)
    # Without a mark, words are prose and not products of variables.
    return not (is_prose and _has_words(given)) and same_formula(given, wanted)


def _marked(text: str) -> str | None:
    if boxes := [*re.finditer(r"\\(?:boxed|fbox)\s*\{", text)]:
        depth, start = 1, boxes[-1].end()
        for token in re.finditer(r"\\.|[{}]", text[start:]):
            depth += {"{": 1, "}": -1}.get(token[0], 0)
            if not depth:
                return text[start : start + token.start()]
        return ""  # the reply was cut inside its box
    # Markdown's headings begin with #### too, so only a last line counts, or one that holds just a number.
    for line in reversed(re.findall(r"####[ \t]*(\S.*)", text)):
        if text.rstrip().endswith(line.rstrip()) or quantities.NUMBER.fullmatch(line.strip()):
            return line
    inside, closed, _ = text.rpartition("</answer>")
    return inside.rpartition("<answer>")[2] if closed else None


def _answer_in(value: Any, *, is_solution: bool) -> str:
    """Return the answer that a field is or marks, or else an empty text."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if not isinstance(value, str | int | float) or (isinstance(value, float) and not math.isfinite(value)):
        return ""
    text = final_answer(str(value))
    words = WORD.findall(COMMANDS.sub("", text))
    # Some sets keep a bare answer in `solution`.
    has_several_words = bool(words) and len(text.split()) > 1
    is_prose = has_several_words if is_solution else len(words) > MAX_WORDS
    return "" if is_prose and not isinstance(text, _Marked) else str(text)


def _plain(text: str) -> tuple[str, bool]:
    """Return a text without the LaTeX and Markdown that only decorate it, and whether it was all set as math."""
    text = re.sub("[¼-¾⅐-⅞]", r" \g<0>", re.sub("[²³¹⁰⁴-⁹]+", lambda power: f"^{{{power[0]}}}", str(text)))
    text = re.sub(r"\s+", " ", unicodedata.normalize("NFKC", text)).translate(str.maketrans(SYMBOLS))
    text = re.sub(r"(?<![\w)])\*\*(.{1,200}?)\*\*(?!\w)", r"\1", text).strip().removesuffix(".")
    if math_only := re.fullmatch(rf"{MATH}|\\boxed ?\{{((?:(?!\\boxed).)*)\}}", text):
        text = math_only[math_only.lastindex or 0]
    for pattern, plainly in LATEX:
        text = re.sub(pattern, plainly, text)
    return text.strip().removesuffix(".").rstrip(), bool(math_only)


def _spelling(text: str) -> str:
    """Spaces matter only between letters and between digits. Case matters only in a formula."""
    if (_has_words(text) or text.isalpha()) and not re.search(r"[\\^=+]", text):
        text = text.casefold()
    return re.sub(r"(?<=\W) (?!\d{3})| (?=\W)", "", text)


def _has_words(text: str) -> bool:
    return bool(WORD.search(COMMANDS.sub("", text)))


def _stands_alone(before: str) -> bool:
    """Whether what follows these words is stated, and not denied or offered as one of several."""
    return not any(map(quantities.CHANGES_A_VALUE.fullmatch, before[-40:].split()[-1:]))


def _last_letter(text: str) -> str | None:
    no_word = r"(?![AI] (?!is\b)[a-z]|I['’])"  # "A" and "I" are words too
    stated = [*re.finditer(rf"(?i:answer)(?: is)?\W{{1,4}}{no_word}([A-J]|[a-j](?! \w))\b", text)]
    letters = stated or [*re.finditer(rf"(?<![\w'’]){no_word}([A-J])\b", text)]
    if not letters or re.match(r"\)?,? (?:or|and)\b|\)?[,/] ?\(?[A-J]\b", text[letters[-1].end() :]):
        return None
    return letters[-1][1].upper() if _stands_alone(text[: letters[-1].start(1)].rstrip("(")) else None
