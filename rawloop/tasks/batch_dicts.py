"""The loops of 0.1 take a batch as a dict, in which `rows` and `targets` are counts."""

from dataclasses import replace

from rawloop.batches import Batch
from rawloop.packing import Packed


def as_dict(packed: Packed) -> Batch:
    tensors = {"input_ids": packed.input_ids[None], "labels": packed.targets, "picked": packed.target_positions}
    counts = {"rows": len(packed.rows), "targets": len(packed.targets)}
    return {"packed": packed, "target_rows": packed.target_rows, **tensors, **counts}


def as_packed(batch: Batch) -> Packed:
    """Undo `as_dict`, keeping any change that the loop has made to the tokens or the labels."""
    tensors = {"input_ids": batch["input_ids"][0], "targets": batch["labels"], "target_positions": batch["picked"]}
    return replace(batch["packed"], target_rows=batch["target_rows"], **tensors)
