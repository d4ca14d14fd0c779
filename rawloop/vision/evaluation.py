"""Metrics for each source of a mix, and answers to a few of its questions."""

import json
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from rawloop.models.decoder import generating
from rawloop.packing import to_device
from rawloop.text.chat.encoding import restored
from rawloop.text.chat.messages import PICTURE
from rawloop.vision.batches import FIRST_OWN_KIND, Mix
from rawloop.vision.data import MARKER, count_images, images_of, process


def answer_row(model: Any, processor: Any, mix: Mix, row: int, max_new_tokens: int) -> dict[str, str]:
    """Answer a row's last question greedily. Under FSDP every rank must call it, with the same row."""
    source, index = mix.locate(row)
    (messages, _), texts = restored(source["example"][index]), json.loads(source["texts"][index])
    last = texts["reply"]
    images = images_of(source, index)[: count_images(messages[:last])]
    inputs = to_device(process(processor, [texts["asked"]], [images]), model.device)
    with generating(model):
        tokens = model.generate(**inputs, max_new_tokens=max_new_tokens, max_length=None, do_sample=False)
    text = processor.tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    prompt = messages[last - 1]["content"].replace(PICTURE, MARKER)
    return {"prompt": prompt, "text": text.strip(), "answer": messages[last]["content"]}


@torch.no_grad()
def sample_answers(
    answer: Callable[[Mix, int, int], dict[str, str]], valid: Mix, *, count: int, max_new_tokens: int
) -> list[dict[str, Any]]:
    """Call `answer`, which is `answer_row` with its model given, on evenly spaced rows. Every rank must call it."""
    rows = np.flatnonzero(valid.kinds < FIRST_OWN_KIND).tolist()
    count = min(count, len(rows))
    return [answer(valid, rows[at * len(rows) // count], max_new_tokens) for at in range(count)]


def metric_names(valid: Mix | None, *, own_model: bool) -> list[str]:
    """Return the names of the metrics that `score` gives."""
    kinds = ["loss"] if own_model or (valid and valid.has_own) else ["loss", "accuracy"]
    prefixes = ["", *(f"{name}/" for name in valid.names)] if valid else [""]
    return [f"eval_{prefix}{kind}" for prefix in prefixes for kind in kinds]


def score(valid: Mix, outputs: list[list[float]], *, own_model: bool) -> tuple[dict[str, float], list[dict[str, Any]]]:
    """Return the metrics and the predictions, given each row's summed loss, wrong tokens and targets.

    A row with no wrong token is one that greedy decoding would answer exactly.
    """
    losses, wrong, targets = np.array(outputs).T
    metrics = {"eval_loss": float(losses.sum() / max(targets.sum(), 1)), "eval_accuracy": float((wrong == 0).mean())}
    metrics |= {f"eval_{name}/loss": mean for name, mean in valid.means(losses, targets).items()}
    metrics |= {f"eval_{name}/accuracy": mean for name, mean in valid.means(wrong == 0, np.ones(len(valid))).items()}
    predictions = []
    for row, (loss, errors, count) in enumerate(outputs):
        place = {"source": valid.names[valid.source_of[row]], "row": valid.locate(row)[1]}
        exact = {} if np.isnan(errors) else {"exact": errors == 0}  # the user's own loss counts no errors
        predictions.append({**place, "targets": int(count), "loss": loss / max(count, 1), **exact})
    return {name: metrics[name] for name in metric_names(valid, own_model=own_model)}, predictions
