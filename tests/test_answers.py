"""GRPO's default reward is right, or it refuses."""

import sys

import pytest

from rawloop import UsageError
from rawloop.recipes.grpo import reward

HALVES = ["1/2", r"\frac{1}{2}", r"\dfrac12", ".5", "0.5", "0.50", "2/4", "½", "5e-1", r"$\frac{1}{2}$"]
FRAMES = ["{}", "So it is {}.", "#### {}", r"First 3. \boxed{{{}}} after 4 steps", "<answer>{}</answer> 9", "**{}**"]


@pytest.mark.parametrize("frame", FRAMES)
def test_every_spelling_of_a_half_equals_every_other_and_nothing_else(frame):
    for said in HALVES:
        assert [reward(frame.format(said), {"answer": right}) for right in HALVES] == [1] * len(HALVES), said
        assert not any(reward(frame.format(said), {"answer": right}) for right in ("2", "1", "3/2", "5", "-1/2")), said
        assert reward("0.5", {"solution": frame.format(said)}) == 1, said


@pytest.mark.parametrize(
    ("reply", "answer", "expected"),
    [
        ("3 + 4 = 7.", "3 + 4 = <<3+4=7>>7 in all\n#### 7", 1),
        ("7", "3 + 4 = 7", 1),
        ("$1,200.50", 1200.5, 1),
        (r"\boxed{1{,}200}", "1200", 1),
        ("7, not 8", "7", 0),
        ("-5", "5", 0),
        ("−5", "5", 0),
        ("It is −5.", -5, 1),
        ("a loss: -$5", "-5", 1),
        (r"It is $-\frac{1}{2}$", "-0.5", 1),
        ("8-5", "5", 1),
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
        ("D", "The right one is D.", 1),
    ],
    ids=lambda value: str(value)[:30],
)
def test_values_are_compared(reply, answer, expected):
    rows = {"answer": answer}, {"Answer": answer}, {"solution": answer}, {"reward_model": {"ground_truth": answer}}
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
        (r"\boxed{3\pi}", r"The area is then $3\pi$.", 1),
        ("3", r"The area is then $3\pi$.", 0),
    ],
)
def test_formulas_are_compared(reply, answer, expected):
    pytest.importorskip("math_verify")
    assert reward(reply, {"answer": answer}) == expected


@pytest.mark.parametrize("answer", ["none", "Paris", "It is in Paris", True, ["1", "2"], {"value": 1}, float("nan")])
def test_an_answer_that_cannot_be_read_is_refused(answer):
    with pytest.raises(UsageError, match="neither a number"):
        reward("none", {"answer": answer})


def test_a_formula_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "math_verify", None)
    with pytest.raises(UsageError, match="pip install math-verify"):
        reward("1", {"answer": r"\sqrt{77}"})
