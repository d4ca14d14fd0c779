"""One-line reviews generated from a small, model-written grammar, labelled by the rule that makes them."""

from itertools import product
from typing import Any

THINGS = ["soup", "coffee", "room", "film", "book", "music", "garden", "service", "bread", "view"]
OPINIONS = {
    "negative": ["awful", "dull", "terrible", "poor", "dreadful", "really bad"],
    "positive": ["wonderful", "lovely", "excellent", "great", "delightful", "really good"],
}
FRAMES = ["The {} was {}", "I thought the {} was {}", "We found the {} {}", "My friend called the {} {}"]
ENDINGS = [".", " today.", " last week.", ", as usual."]


def reviews() -> list[dict[str, Any]]:
    """Return 1,920 distinct reviews, each with its subject, its class and the characters of its opinion."""
    rows = []
    for thing, frame, ending, label in product(THINGS, FRAMES, ENDINGS, OPINIONS):
        for opinion in OPINIONS[label]:
            start = frame.format(thing, opinion)
            spans = [[len(start) - len(opinion), len(start)]]
            rows.append({"text": start + ending, "thing": thing, "label": label, "spans": spans})
    return rows


def labelled_texts() -> list[dict[str, Any]]:
    return [{"text": row["text"], "label": row["label"]} for row in reviews()]


def numbered_texts() -> list[dict[str, Any]]:
    return [{"text": row["text"], "label": int(row["label"] == "positive")} for row in reviews()]


def texts_with_spans() -> list[dict[str, Any]]:
    return [{"text": row["text"], "spans": row["spans"]} for row in reviews()]


def prompts_and_completions() -> list[dict[str, Any]]:
    ask = "Write a {label} review of the {thing}.\n"
    return [{"prompt": ask.format(**row), "completion": row["text"]} for row in reviews()]


def preferences() -> list[dict[str, Any]]:
    """Return pairs that prefer a review with the opinion that was asked for."""
    rows, opposite = prompts_and_completions(), len(OPINIONS["negative"])
    others = [rows[at + opposite if at // opposite % 2 == 0 else at - opposite] for at in range(len(rows))]
    return [
        {"prompt": row["prompt"], "chosen": row["completion"], "rejected": other["completion"]}
        for row, other in zip(rows, others, strict=True)
    ]
