"""Micro-batches of a mix: packed text, a processor's padded images, or what the user's own collator makes."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from rawloop.batches import Batch, cut_step, seed_step
from rawloop.data import mixing
from rawloop.errors import UsageError
from rawloop.packing import IGNORE, Packed, pack, pack_aligned
from rawloop.vision.data import branches_of, images_of, process

TEXT, IMAGES, FIRST_OWN_KIND = 0, 1, 2  # kinds of row; each of the user's own datasets is a kind to itself


@dataclass(frozen=True)
class OwnRows:
    """The user's own dataset and collator. Its items are read only when a step needs them."""

    items: Any
    collator: Callable[[list[Any]], Any]
    digest: str

    def __len__(self) -> int:
        return len(self.items)

    def summary(self) -> str:
        return f"{len(self):,} rows"


class Mix(mixing.Mix):
    """Sources laid end to end. A micro-batch holds one kind of row: text, images, or one of the user's datasets."""

    def __init__(self, sources: dict[str, Any], weights: Sequence[float] | None = None) -> None:
        super().__init__(sources, weights)
        described = [self._describe(number, source) for number, source in enumerate(self.sources)]
        self.kinds, self.lengths = map(np.concatenate, zip(*described, strict=True))
        self.targets, self.has_own = self.tokens, bool(self.kinds.max() >= FIRST_OWN_KIND)

    def cut(
        self, rows: Sequence[int], *, rank: int, world: int, max_rows: int, device: torch.device, packs_text: bool
    ) -> list[tuple[list[int], bool]]:
        """Return this rank's micro-batches, each with whether it is real. All ranks get the same kinds in turn.

        A rank that lacks a kind runs another's row at no weight. Otherwise it would skip the vision tower, whose
        layers are collectives under FSDP.
        """
        pieces = []
        for kind in sorted(set(self.kinds[list(rows)])):
            alike = [row for row in rows if self.kinds[row] == kind]
            options: dict[str, Any] = {"max_rows": max_rows, "packed": packs_text and kind == TEXT, "device": device}
            mine = cut_step(alike, self.lengths, rank=rank, world=world, **options)
            pieces += [(piece or [min(alike, key=lambda row: self.lengths[row])], bool(piece)) for piece in mine]
        return pieces

    def own_targets(self, micro_batches: Sequence[tuple[list[int], bool, Batch]]) -> list[float]:
        """Return, by source, the targets that the user's collators counted in these `(rows, is real, batch)`."""
        counts = [0.0] * len(self.sources)
        for rows, real, batch in micro_batches:
            if real and self.kinds[rows[0]] >= FIRST_OWN_KIND:
                counts[self.source_of[rows[0]]] += batch["targets"]
        return counts

    def eval_pieces(self, *, rank: int, world: int, max_rows: int) -> list[tuple[list[int], bool]]:
        """As `cut`, for all rows. The batches do not depend on the number of ranks, so neither do the predictions."""
        pieces = []
        for kind in sorted(set(self.kinds)):
            alike = sorted(np.flatnonzero(self.kinds == kind).tolist(), key=lambda row: -self.lengths[row])
            size = max_rows if kind < FIRST_OWN_KIND else 1  # the user's loss is one sum for the batch
            for turn in range(math.ceil(len(alike) / (size * world))):
                piece = alike[(turn * world + rank) * size :][:size]
                pieces.append((piece or alike[-1:], bool(piece)))
        return pieces

    @staticmethod
    def _describe(number: int, source: Any) -> tuple[np.ndarray, ...]:
        if isinstance(source, OwnRows):
            return np.full(len(source), FIRST_OWN_KIND + number), np.ones(len(source), int)
        kinds = np.where(source["images"].lengths() > len("[]"), IMAGES, TEXT)
        return kinds, source["input_ids"].lengths()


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
        texts, images, all_labels = [], [], []
        for place in located:
            pictures = images_of(*place)
            for text, count, marks in branches_of(*place):
                texts.append(text)
                images.append(pictures[:count])
                all_labels.append(torch.from_numpy(marks.astype(np.int64)))
        inputs = process(processor, texts, images)
        whole, labels = inputs["input_ids"].shape, pad_sequence(all_labels, batch_first=True, padding_value=IGNORE)
        for name, value in inputs.items():
            is_per_token = getattr(value, "shape", ())[:2] == whole and "pixel" not in name
            if is_per_token:  # the processor saw each text before it was cut to max_length
                inputs[name] = value[:, : labels.shape[1]]
        if not torch.equal(inputs["input_ids"][labels != IGNORE], labels[labels != IGNORE]):
            raise UsageError("A row's tokens have changed since the run began. Was an image replaced?")
        inputs["labels"], targets = labels, float(mix.targets[rows].sum())
    return inputs | {"arguments": list(inputs), "targets": targets}
