"""Read a plain number, with its unit, from an answer. Whatever might change the number's value is no unit."""

import re
from fractions import Fraction
from string import ascii_lowercase
from typing import NamedTuple

MAX_CHARS = 1000  # Python refuses to read much longer numbers
DECIMAL = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d{1,3}(?: \d{3})+(?![\d/])|\d+)(?:\.\d+)?(?:[eE][-+]?\d{1,3}(?!\d))?|\.\d+"
NUMBER = re.compile(
    r"(?P<sign>[-+]?)(?P<currency>[$€£¥] ?)?(?:(?P<whole>\d+) (?=\d+/\d))?"
    rf"(?P<top>{DECIMAL})(?: ?/ ?(?P<bottom>-?(?:{DECIMAL})))?"
)
LATEX_FRACTION = re.compile(r"(?<![\d^_])(-?) ?(\d*) ?\\frac ?(?:\{(-?[\d.,]+)\}|(\d)) ?(?:\{(-?[\d.,]+)\}|(\d))")
QUANTITY = re.compile(rf"(?:(?P<name>[a-zA-Z]) ?= ?)?{NUMBER.pattern}(?P<unit>.*)")
# Any other short word is taken for variables, as in `2 ab`.
SHORT_UNITS = r"[cmk]m|kg|m[lL]|ft|yd|oz|lbs?|hrs?|mph|kph"  # these may touch their number
MEASURES = re.compile(rf"{SHORT_UNITS}|in|mi|mg|sq|cc|Hz|Pa|[kM][JNW]|°[CF]?|%|[个只本元人天米岁次张名件個円개명원]")
LETTER_UNITS = [*"mgshlLNJVW"]
PLURAL = re.compile(
    r"\w+[^s]s|feet|people|children|(?:wo)?men|teeth|mice|geese|sheep|fish|percent|yen|yuan|min|sec|mol"
)
CHANGES_A_VALUE = re.compile(
    r"(?:hundred|thousand|dozen|score|gross|grand|lakh|crore|tausend|hundert|mil|mila|mille|mio|bil|ten|tenth|half"
    r"|halve|third|quarter|fourth|fifth|sixth|seventh|eighth|ninth|twelfth|hundredth|thousandth)s?"
    r"|(?:m|b|tr|quadr|quint|z)ill?[hij]?[oóa](?:n|rd|es)\w*|squared|cubed|doubled|tripled|halved|factorial|sqrt"
    r"|root|power|sin|cos|tan|log|exp|alpha|beta|gamma|delta|theta|lambda|omega|phi|tau|plus|minus|negative|over"
    r"|under|above|below|than|least|most|max|maximum|minimum|and|or|nor|not|never|no|maybe|perhaps|ish|repeating"
    r"|recurring|between|twice|thrice|upwards|onwards|\w+n['’]t",
    re.IGNORECASE,
)
SMALL_WORDS = re.compile(r"\b(?:a(?= [a-z]{3})|an|and(?= [a-z])|as|at|be|by|do|he|i[fst]|my|o[fn]|so|to|up|we)\b")


class Quantity(NamedTuple):
    value: Fraction
    name: str  # the x of `x = 5`
    currency: str
    unit: str


def quantity(text: str, *, is_math: bool) -> Quantity | None:
    """Return the quantity that is the whole text, if it is one. In math, a bare letter is a variable and no unit."""
    found = QUANTITY.fullmatch(_with_slashes(text).strip()) if len(text) < MAX_CHARS else None
    if not found:
        return None
    if (unit := _unit(found["unit"], is_math or bool(found["currency"]), is_one=found["top"] == "1")) is None:
        return None
    parts = found["whole"] or "0", found["top"], found["bottom"] or "1"
    whole, top, bottom = (Fraction(re.sub("[, ]", "", part)) for part in parts)
    if not bottom:
        return None
    value = (whole + top / bottom) * (-1 if found["sign"] == "-" else 1)
    return Quantity(value, found["name"] or "", (found["currency"] or "").strip(), unit)


def last_quantity(prose: str) -> Quantity | None:
    """Return the last number of a text, unless that is only part of an expression, a range or a doubt."""
    prose = _with_slashes(prose)
    if not (numbers := [*NUMBER.finditer(prose)]):
        return None
    number = numbers[-1]
    before, after = prose[: number.start()][-40:], prose[number.end() :]
    last_word = re.search(r"([\w'’]*)[ $]*\Z", before)
    is_operand = re.search(r"(?:[-+*/^_\\{<>≤≥≠±×÷·√]|\\(?!approx)[a-z]+|!=|[<>]=)[ ($]*\Z", before)
    is_attached = re.search(r"(?:[A-Za-z\d)}]|\d[:,.]|\d[,;] |\d (?:to|x) )\Z", before)
    if is_operand or is_attached or (last_word and CHANGES_A_VALUE.fullmatch(last_word[1])):
        return None
    # The rest of its clause must read as a unit would.
    clause = re.split(r"[.,;:!?。，](?!\w)(?! or\b)|\n", after)[0]
    words = _words(SMALL_WORDS.sub("", re.sub(r"\\[)\]]|[$)]|['’]s?", "", clause)))
    is_plain = words is not None and all(_is_word(word) or word in LETTER_UNITS for word in words)
    return quantity(number[0], is_math=False) if is_plain else None


def are_equal(said: Quantity, right: Quantity) -> bool:
    """A name, a currency or a unit may be missing on one side, but may not differ."""
    if any(one and other and one != other for one, other in zip(said[1:], right[1:], strict=True)):
        return False
    # A row may hold 1/3 as a float, which then has about 16 digits.
    is_rounded = len(str(right.value.numerator)) > 13 and right.value.denominator > 10**9
    return abs(said.value - right.value) <= abs(right.value) * Fraction(is_rounded, 10**14)


def _with_slashes(text: str) -> str:
    """Write each LaTeX fraction of two numbers as `1/2`, and a mixed number as `2 1/2`."""

    def plain(found: re.Match[str]) -> str:
        sign, whole, *parts = found.groups("")
        return f" {sign}{whole}{' ' if whole else ''}{parts[0] or parts[1]}/{parts[2] or parts[3]}"

    return LATEX_FRACTION.sub(plain, text) if r"\frac" in text else text


def _unit(text: str, is_math: bool, *, is_one: bool) -> str | None:
    """Return what follows a number in one spelling, or None if it is more than a unit."""
    if not text:
        return ""
    if not (words := _words(text)):
        return None
    is_bracketed = text.lstrip()[0] in "(["
    # One letter is a unit only where it cannot be a factor, nor the m of "$7 m".
    letters = LETTER_UNITS if text[0] == " " and (is_bracketed or not is_math) else []
    if not all(_is_word(word) or word in letters or word == "of" for word in words):
        return None
    # No list has every word that changes a value, so bare words must also look like a measure or like things.
    is_counted = any(MEASURES.fullmatch(word) or PLURAL.fullmatch(word) or word in letters for word in words)
    if not (is_counted or is_bracketed or is_one):
        return None
    spelt = " ".join(word.lower().removesuffix("s") or word for word in words)
    return spelt.replace("percent", "%").replace("degree", "°") + "".join(re.findall(r"\^\d", text))


def _words(text: str) -> list[str] | None:
    """Return the words that follow a number, or None if the first is a factor that touches it, as in `2ab`."""
    if re.match("[A-Za-z]", text) and not re.match(rf"(?:{SHORT_UNITS})\b", text):
        return None
    pieces = re.split(r"[ ()\[\]/]+|(?<=[a-z)])\^[23]", text.replace("(s)", "s"))
    return [piece.removesuffix(".") for piece in pieces if piece]


def _is_word(word: str) -> bool:
    """Whether it is a measure or an ordinary word, and neither a run of variables nor one that changes a value."""
    if MEASURES.fullmatch(word):
        return True
    is_spelt = re.fullmatch(r"(?:[A-Za-z]+-)*(?=.*[aeiouyAEIOU])[A-Za-zà-öø-ÿ]{3,}|[A-Z]{2,}s", word)
    changes_a_value = any(map(CHANGES_A_VALUE.fullmatch, word.split("-")))
    return bool(is_spelt) and word.lower() not in ascii_lowercase and not changes_a_value
