"""GRPO's default reward pays a right answer, and in doubt pays nothing."""

import signal
import sys

import pytest

from rawloop import UsageError
from rawloop.recipes.grpo import reward
from rawloop.text import answers
from rawloop.text.rl import formulas

HALVES = ["1/2", r"\frac{1}{2}", r"\dfrac12", ".5", "0.5", "0.50", "2/4", "½", "5e-1", r"$\frac{1}{2}$"]
FRAMES = ["{}", "So it is {}.", "#### {}", r"First 3. \boxed{{{}}} after 4 steps", "<answer>{}</answer> 9", "**{}**"]


@pytest.mark.parametrize("frame", FRAMES)
def test_every_spelling_of_a_half_equals_every_other_and_nothing_else(frame):
    for said in HALVES:
        assert [reward(frame.format(said), {"answer": right}) for right in HALVES] == [1] * len(HALVES), said
        assert not any(reward(frame.format(said), {"answer": right}) for right in ("2", "1", "3/2", "5", "-1/2")), said


@pytest.mark.parametrize(
    ("reply", "answer", "expected"),
    [
        ("3 + 4 = 7.", "3 + 4 = <<3+4=7>>7 in all\n#### 7", 1),
        ("$1,200.50", 1200.5, 1),
        (r"\boxed{1{,}200}", "1200", 1),
        ("7, not 8", "7", 0),
        ("-5", "5", 0),
        ("−5", "5", 0),
        ("It is −5.", -5, 1),
        ("a loss: -$5", "-5", 1),
        (r"It is $-\frac{1}{2}$", "-0.5", 1),
        ("8-5", "5", 0),
        ("0.00002", 2e-05, 1),
        ("1234", "1.234E+03", 1),
        ("3 eggs", 3, 1),
        ("It costs 3!", "3 dollars", 1),
        ("0", 0, 1),
        ("", 0, 0),
        ("1/3", 1 / 3, 1),
        ("0.33", "1/3", 0),
        ("1/0", "1", 0),
        ("2 1/2", "1/2", 0),
        (r"2\frac{1}{2}", "2.5", 1),
        ("答案是１２个", "12", 1),
        ("10000000000000001", "10000000000000000", 0),
        (r"\boxed{5\text{ cm}}", "5", 1),
        (r"\boxed{x = 5}", "5", 1),
        (r"\boxed{90^\circ}", "90", 1),
        (r"\boxed{3} or \boxed{4}", "3", 0),
        (r"It is 4: \boxed{4", "4", 0),
        ("<think>5</think>No idea", "5", 0),
        ("#### Step 1\nIt is 6.", "6", 1),
        ("It is √2", "2", 0),
        ("It is x²", "2", 0),
        ("It is 2π", "2", 0),
        ("9" * 5000, "9", 0),
        ("1e999999999", "1", 0),
        ("The answer is B", "B", 1),
        ("The answer is B", "A", 0),
        ("The answer is (b). A metal conducts, unlike C.", "B", 1),
        ("B) tin. I think so. A metal is shiny", "(B)", 1),
        (r"\boxed{\text{C}}", "c", 1),
        ("A", "A", 1),
        ("D", "The right one is D.", 0),
        ("The right one is D.", "D", 1),
        ("It is A or B.", "B", 0),
        ("The answer is A or B.", "A", 0),
        ("It is not B.", "B", 0),
        (r"\boxed{A) tin B) wax}", "A", 0),
        (r"\boxed{A. Smith}", "A. Jones", 0),
        # Words are compared as text.
        (r"\boxed{\text{Lisbon}}", "Lisbon", 1),
        ("lisbon.", "Lisbon", 1),
        (r"\boxed{Porto}", "Lisbon", 0),
        (r"\boxed{silent}", "listen", 0),
        (r"\boxed{tea}", "eat", 0),
        (r"\boxed{on}", "no", 0),
        (r"\boxed{\text{New York}}", "New York", 1),
        ("#### true", True, 1),
        (r"\boxed{Apollo 11}", "11", 0),
        (r"\boxed{3:30}", "3:30", 1),
        (r"\boxed{1:10}", "3:30", 0),
        ("At 3:30", "30", 0),
        (r"\boxed{2020-02-04}", "2020-01-05", 0),
        # A unit may be missing on one side, and may not differ.
        (r"\boxed{1500}", "1 500", 1),
        (r"\boxed{500}", "1 500", 0),
        (r"\boxed{12}", "12 (wheels)", 1),
        (r"\boxed{12}", "12 wheels", 1),
        (r"\boxed{12}", "12 (toy cars)", 1),
        (r"\boxed{12}", "12 (pieces of cake)", 1),
        (r"\boxed{12}", "12 m", 1),
        (r"\boxed{12}", "12cm", 1),
        (r"\boxed{12}", r"$12 \mathrm{~m}^{2}$", 1),
        (r"\boxed{12}", "12 (km/h)", 1),
        (r"\boxed{12}", "12 millimeters", 1),
        (r"\boxed{12}", "$12 m$", 0),
        (r"\boxed{12 m}", "12", 0),
        (r"\boxed{12\text{ m}}", "12 m", 1),
        (r"\boxed{12\text{ km}}", "12 cm", 0),
        (r"\boxed{12\text{ cm}^3}", "12 cm^2", 0),
        (r"\boxed{1 \text{ wheel}}", "1 (wheels)", 1),
        (r"\boxed{\$12}", "€12", 0),
        (r"\boxed{50\%}", "50", 1),
        (r"\boxed{y = 5}", "x = 5", 0),
        ("So she makes $18.", "18", 1),
        ("She makes $18 a day at the farmers' market.", "18", 1),
        ("It is at least 3.", "3", 0),
        ("It is 4 or 3.", "3", 0),
        ("It is not 3.", "3", 0),
        ("It is negative 3.", "3", 0),
        ("It is 3 and a half.", "3", 0),
        ("It is 3, or more.", "3", 0),
        ("So x > 3", "3", 0),
        ("It is 4, 3", "3", 0),
        ("#### 3 oder mehr", "3", 0),
        ("#### 3 point five", "3", 0),
        ("#### 3 eggs", "3", 1),
        ("#### 7", "$7 m", 0),
        ("#### 7", "7 (T-shirts)", 1),
        ("#### 7", "7 [N]", 1),
        (r"\boxed{not 0}", "0", 0),
        (r"\boxed{4, 3}", "3", 0),
        (r"\boxed{0.3333333}", "1/3", 0),
        (r"\boxed{1000000000000.6}", "1000000000000.5", 0),
        # Reasoning is no answer.
        ("<think>Maybe 3. Or let me try 7", "7", 0),
        (r"<think>a</think>\boxed{7}<think>But", "7", 0),
        (r"[THINK]\boxed{7}[/THINK]It is 8.", "7", 0),
        ("<|channel>thought\n\\boxed{12}<channel|>It is 15.", "15", 1),
    ],
    ids=lambda value: str(value)[:30],
)
def test_values_are_compared(reply, answer, expected):
    rows = (
        {"answer": answer},
        {"Answer": answer},
        {"final_answer": [answer]},
        {"reward_model": {"ground_truth": answer}},
    )
    assert [reward(reply, row) for row in rows] == [expected] * 4


@pytest.mark.parametrize(
    ("reply", "answer", "expected"),
    [
        (r"\boxed{\sqrt{8}}", r"2\sqrt{2}", 1),
        (r"\boxed{2}", r"2\sqrt{2}", 0),
        (r"It is $\sqrt{2}$", "2", 0),
        (r"It is $\frac{\pi}{2}$", "2", 0),
        (r"\boxed{2^3}", "8", 1),
        (r"So we get $1 + x^2$", "x^2+1", 1),
        ("1", "x^2+1", 0),
        (r"\boxed{(1, 2)}", "(1,2)", 1),
        (r"\boxed{2}", "(1,2)", 0),
        (r"\boxed{3\pi}", r"The area is then $\boxed{3\pi}$.", 1),
        (r"\boxed{2}", "2ab", 0),
        (r"\boxed{2xy}", "2ab", 0),
        (r"\boxed{2ab}", "2ab", 1),
        (r"\boxed{2 b a}", "2ab", 1),
        (r"\boxed{2}", "2θ", 0),
        (r"\boxed{a-b}", "a-b", 1),
        (r"\boxed{b-a}", "a-b", 0),
        (r"\boxed{n!}", "n!", 1),
        (r"\boxed{n}", "n!", 0),
        (r"\boxed{x+y+1=0}", "2x - 3y + 4 = 0", 0),
        (r"\boxed{2x-3y=-4}", "2x - 3y + 4 = 0", 1),
        (r"\boxed{0}", "2x - 3y + 4 = 0", 0),
        (r"\boxed{x+y+1=0}", "0", 0),
        (r"\boxed{5}", "x+y=5", 0),
        (r"\boxed{x^2=-1}", "x^2=-4", 0),
        (r"\boxed{1=2}", "3=4", 0),
        (r"\boxed{\frac{2}{999!}}", r"\frac{1}{999!}", 0),
        (r"\boxed{\sin \pi}", "0", 1),
        (r"\boxed{2i+1}", "1+2i", 1),
        (r"\boxed{x=3=5}", "5", 0),
        (r"\boxed{\sin 30^\circ}", r"\sin 30", 0),
        (r"\boxed{2x+3}", "$y = 2x + 3$", 1),
        (r"\boxed{2x}", "$f(x)=2 x$", 1),
        (r"\boxed{2\pi r}", r"2\pi R", 0),
        (r"\boxed{\frac{1}{2^{99}}}", r"\frac{1}{2^{100}}", 0),
        (r"\boxed{3.2\times10^{-19}}", r"1.6\times10^{-19}", 0),
        (r"\boxed{1.6\times10^{-19}}", "1.6e-19", 1),
        (r"\boxed{1.414214}", r"\sqrt2", 0),
        (r"\boxed{0.5x}", r"\frac{x}{2}", 1),
        (r"\boxed{52_6}", "52_8", 0),
        (r"\boxed{52_{8}}", "52_8", 1),
        (r"\boxed{1,2}", r"1,2,\ldots", 0),
        (r"\boxed{3,1}", "$1$, $3$", 1),
        (r"\boxed{(2,1)}", "(1,2)", 0),
        (r"\boxed{[1,2)}", r"\left[ 1, \frac{4}{2} \right)", 1),
        (r"\boxed{[1,2]}", "[1,2)", 0),
        (r"\boxed{\sqrt{8}\text{ cm}}", r"2\sqrt{2}\text{ km}", 0),
        (r"\boxed{2\sqrt2 \text{ or more}}", r"2\sqrt{2}", 0),
        (r"\boxed{\begin{pmatrix} 0.5 \\ 2 \end{pmatrix}}", r"\begin{pmatrix} 1/2 \\ 2 \end{pmatrix}", 1),
        ("It is not $x^2+1$", "x^2+1", 0),
        ("3", r"The area is then $3\pi$.", 0),
    ],
)
def test_formulas_are_compared(reply, answer, expected):
    pytest.importorskip("math_verify")
    assert reward(reply, {"answer": answer}) == expected


CHANGES = [
    " million",
    " (million)",
    r"\text{ million}",
    " thousand",
    " dozen eggs",
    " Millionen",
    " bn",
    "k",
    "万",
    "억",
]
CHANGES += [" or more", " at most", " and a half", " hundredths", " squared", "+", "^2", "²", " x", " ab", " abc", "ab"]
CHANGES += ["θ", r"\pi", " pi", "i", "(n)", " million dollars", " миллиона", " twice", " upwards"]


@pytest.mark.parametrize("change", CHANGES)
def test_nothing_that_changes_a_value_is_dropped_on_either_side(change):
    pytest.importorskip("math_verify")
    for frame in ("#### {}", r"\boxed{{{}}}", "So it is {}."):
        assert reward(frame.format(f"3{change}"), {"answer": "3"}) == 0, frame
        assert reward(frame.format(3), {"answer": f"3{change}"}) == 0, frame
    assert reward(rf"\boxed{{3{change}}}", {"answer": f"3{change}"}) == 1


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"solution": ["There are eight, and 12 edges."], "final_answer": ["8"]}, "8"),
        ({"solution": r"So \boxed{8}.", "reward_model": {"ground_truth": "9"}}, "9"),
        ({"solution": r"It is $\boxed{\{8\}}$, and not 12."}, r"\{8\}"),
        ({"solution": "4 + 4 = 8\n#### 8", "answer": None}, "8"),
        ({"solution": r"$\frac{1}{8}$"}, r"$\frac{1}{8}$"),
    ],
)
def test_the_rows_answer_is_a_field_or_is_marked(row, expected):
    assert answers.right_answer(row) == expected


@pytest.mark.parametrize(
    "row",
    [
        {"solution": "So there are 12."},
        {"answer": "She then has three more than before. " * 4 + "So 12."},
        *({"answer": value} for value in (["1", "2"], {"value": 1}, float("nan"), " ", None, "1}{2", r"\boxed{}")),
    ],
    ids=lambda row: str(row)[:30],
)
def test_a_rows_answer_is_never_guessed(row):
    with pytest.raises(answers.NoAnswer):
        reward("12", row)


def test_a_formula_that_takes_too_long_earns_nothing_and_prints_nothing(monkeypatch, capfd, caplog):
    parser = pytest.importorskip("latex2sympy2_extended.latex2sympy2")
    # The alarm rings at once, in place of a formula that takes seconds.
    monkeypatch.setattr(parser._Latex2Sympy, "parse", lambda *_: signal.raise_signal(signal.SIGALRM))
    assert not formulas._are_same("x^{77}", "x^{77} + 0")
    assert reward("\\boxed{x^{78} \x1b]0;title\x07}", {"answer": "y^{79}"}) == 0
    assert capfd.readouterr() == ("", "") and not caplog.records


def test_a_formula_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "math_verify", None)
    with pytest.raises(UsageError, match="pip install math-verify"):
        reward("1", {"answer": r"\sqrt{77}"})
    assert [reward(text, {"answer": text}) for text in ("no", "a dog", "B", "12 cm")] == [1] * 4
