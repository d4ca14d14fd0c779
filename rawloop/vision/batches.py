"""Micro-batches of a mix: packed text, a processor's padded images, or what the user's own collator makes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from rawloop.batches import Batch, seed_step
from rawloop.errors import UsageError
from rawloop.packing import IGNORE, Packed, pack, pack_aligned
from rawloop.vision.data import branches_of, images_of, process
from rawloop.vision.mix import TEXT, Mix, OwnRows


def pack_mixed(mix: Mix, rows: list[int], processor: Any, *, seed: int = 0, step: int = 0) -> Packed | Batch:
    """Return rows of one kind for `hidden_states`. Rows of the user's own dataset come as `collate` gives them."""
    if isinstance(mix.locate(rows[0])[0], OwnRows):
        return collate(mix, rows, processor, seed=seed, step=step)
    if mix.kinds[rows[0]] == TEXT:
        located = {row: mix.locate(row) for row in rows}
        columns = ("input_ids", "labels", "branches")
        return pack({name: {row: source[name][at] for row, (source, at) in located.items()} for name in columns}, rows)
    inputs = collate(mix, rows, processor)
    # Each branch is a sequence of its own, but counts toward its row.
    sequences = [1 + len(source["branches"][at]) // 2 for source, at in map(mix.locate, rows)]
    owners = torch.from_numpy(np.repeat(np.arange(len(rows)), sequences))
    batch = pack_aligned(inputs["input_ids"].numpy(), inputs["labels"][:, 1:].numpy(), rows)
    padded = {name: inputs[name] for name in inputs["arguments"] if name != "labels"}
    return replace(batch, target_rows=owners[batch.target_rows], padded_inputs=padded)


def collate(mix: Mix, rows: list[int], processor: Any, *, seed: int = 0, step: int = 0) -> Batch:
    """Return the model's arguments for rows of one kind, with `labels` not shifted; `arguments` names them."""
    located = [mix.locate(row) for row in rows]
    if isinstance(source := located[0][0], OwnRows):
        items = []
        for row, (_, index) in zip(rows, located, strict=True):
            seed_step(seed, step, 2**20 + row)  # random augmentation follows the row, not the rank
            items.append(source.items[index])
        inputs = source.collator(items)
        if not isinstance(inputs, Mapping) or "targets" not in inputs:
            raise UsageError("Your collator must return a dict of the model's arguments and `targets`, their count.")
        inputs = dict(inputs)
        targets = float(inputs.pop("targets"))
    else:
        texts, images, each = [], [], []
        for place in located:
            pictures = images_of(*place)
            for text, count, marks in branches_of(*place):
                texts.append(text)
                images.append(pictures[:count])
                each.append(torch.from_numpy(marks.astype(np.int64)))
        inputs = process(processor, texts, images)
        whole, labels = inputs["input_ids"].shape, pad_sequence(each, batch_first=True, padding_value=IGNORE)
        inputs = {
            k: v[:, : labels.shape[1]] if getattr(v, "shape", ())[:2] == whole and "pixel" not in k else v
            for k, v in inputs.items()
        }
        if not torch.equal(inputs["input_ids"][labels != IGNORE], labels[labels != IGNORE]):
            raise UsageError("A row's tokens have changed since the run began. Was an image replaced?")
        inputs["labels"], targets = labels, float(mix.targets[rows].sum())
    return inputs | {"arguments": list(inputs), "targets": targets}
