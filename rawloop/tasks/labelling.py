"""The summed, class-weighted loss of a model that labels whole texts or single tokens."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rawloop.batches import Batch, to_device
from rawloop.data.cache import Rows
from rawloop.loss import IGNORE
from rawloop.run.flags import TrainingFlags
from rawloop.run.settings import flag
from rawloop.tasks.buckets import pad_column, pad_inputs
from rawloop.tasks.cpu_dropout import use_quick_dropout
from rawloop.tasks.lanes import EMPTY, fill_lanes, lane_mask, lay_out

# For each family, the module that holds all its layers, in which tokens meet only through plain attention.
LAYER_STACKS = dict.fromkeys(["bert", "roberta", "xlm-roberta", "camembert", "electra"], "encoder")
LAYER_STACKS["distilbert"] = "transformer"
ENCODER_LANE_TOKENS = 64  # these models have dropout in attention, which makes each pair of positions dear


@dataclass
class LabelFlags(TrainingFlags):
    label_names: tuple[str, ...] = flag((), "The classes in order. By default found in the data.", fixed=True)
    class_weights: tuple[float, ...] = flag((), "Each class's weight in the loss, in that order.", fixed=True)


def name_classes(config: Any, tokenizer: Any, names: Sequence[str]) -> None:
    """Put the class names, and a padding token, where the export keeps them."""
    config.id2label, config.label2id = dict(enumerate(names)), {name: index for index, name in enumerate(names)}
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    # A decoder finds the end of its row by this token.
    config.pad_token_id = config.get_text_config().pad_token_id = tokenizer.pad_token_id


class LabelLoss(nn.Module):
    """Returns a micro-batch's summed loss, and the logits at its labels. Wrap this in DDP or FSDP.

    A row's `labels` are one class for the text, or one for each token with -100 where there is none.
    """

    def __init__(self, model: Any, class_weights: Sequence[float] = ()) -> None:
        super().__init__()
        self.model = model
        self.weights = np.array(class_weights or [1.0] * model.config.num_labels, np.float32)
        self.packed = False
        if model.config.model_type in LAYER_STACKS and not getattr(model.config, "is_decoder", False):
            self._probe()
        if self.packed:
            use_quick_dropout(model)

    def weight(self, data: Rows, rows: Sequence[int]) -> float:
        """Return the total class weight of these rows' labels: what their summed loss is to be divided by."""
        labels = np.concatenate([np.zeros(0, int), *(data["labels"][row] for row in rows)])
        return float(self.weights[labels[labels != IGNORE]].sum(dtype=np.float64))

    def collate(self, data: Rows, rows: list[int]) -> Batch:
        """Return the batch for these rows; for no rows, a filler of zero weight."""
        names: list[str] = [name for name in ("input_ids", "token_type_ids", "labels") if name in data.columns]
        columns = {name: [data[name][row] for row in rows or [0]] for name in names}
        return self._collate(columns, len(rows))

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        with _gradient_by_rows(self.model.get_input_embeddings()):
            logits = self._logits(batch).flatten(0, -2).index_select(0, batch["picked"]).float()
        losses = nn.functional.cross_entropy(logits, batch["labels"], reduction="none")
        return (losses * batch["weights"]).sum(), logits.detach()

    def collate_padded(self, data: Rows, rows: Sequence[int], shape: tuple[int, int]) -> Batch:
        """Return a batch of exactly this shape; its fillers have no label."""
        by_token = type(self.model).__name__.endswith("ForTokenClassification")
        labels = pad_column(data["labels"], rows, shape if by_token else (shape[0], 1), IGNORE)
        weights = torch.from_numpy(self.weights)[labels.clamp(min=0)]
        return pad_inputs(data, rows, shape, self.model.config) | {"labels": labels, "weights": weights}

    def padded(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the summed loss of a `collate_padded` batch, and all its logits. No shape depends on data."""
        if self.packed:  # it takes a ready-made mask, which spares transformers a host read
            owners = batch["attention_mask"] - 1
            batch = batch | {"attention_mask": lane_mask(owners, owners, causal=False, dtype=self.model.dtype)}
        logits = self._logits(batch).float()
        losses = nn.functional.cross_entropy(logits.flatten(0, -2), batch["labels"].flatten(), reduction="none")
        return (losses * batch["weights"].flatten()).sum(), logits.detach()

    def _collate(self, columns: dict[str, list[Any]], rows: int) -> Batch:
        tokens = columns["input_ids"]
        apart = [[row] for row in range(len(tokens))]
        input_ids, owners, _ = lay_out(tokens, apart, self.model.config.pad_token_id)
        labels = lay_out(columns["labels"], apart, IGNORE)[0].flatten()
        picked = ((labels != IGNORE) & (rows > 0)).nonzero().flatten()
        weights = torch.from_numpy(self.weights)[labels[picked]]
        batch: Batch = {"input_ids": input_ids, "picked": picked, "labels": labels[picked], "weights": weights}
        if "token_type_ids" in columns:
            batch["token_type_ids"] = lay_out(columns["token_type_ids"], apart, 0)[0]
        if self.packed:
            sizes = np.array([[len(row)] for row in tokens])
            _, lane_owners, positions = lay_out(tokens, fill_lanes(sizes, 2**31, ENCODER_LANE_TOKENS), 0)
            real = lane_owners != EMPTY
            to_lanes = (lane_owners * input_ids.shape[1] + positions) * real
            to_rows = torch.zeros(input_ids.numel(), dtype=torch.long)
            to_rows[to_lanes[real]] = real.flatten().nonzero().flatten()
            batch |= {"owners": lane_owners, "to_lanes": to_lanes, "to_rows": to_rows.view_as(input_ids)}
        else:
            batch["attention_mask"] = (owners != EMPTY).long()
        return batch | {"rows": rows, "targets": float(weights.sum())}

    def _logits(self, batch: Batch) -> Tensor:
        inputs: Batch = {
            name: batch[name] for name in ("input_ids", "token_type_ids", "attention_mask") if name in batch
        }
        if getattr(self.model.config, "use_cache", False):
            inputs["use_cache"] = False
        with _layers_on_lanes(self.model, batch) if "owners" in batch else nullcontext():
            return self.model(**inputs).logits

    @torch.no_grad()
    def _probe(self) -> None:
        """Pack rows only if each then gets the logits that it gets alone."""
        training = self.model.training
        self.model.eval()
        columns = {"input_ids": [[4, 5, 6], [9, 7, 5]], "labels": [[0], [0]]}
        results = []
        try:
            for self.packed in (False, True):
                results.append(self._logits(to_device(self._collate(columns, 2), self.model.device)))
            self.packed = torch.allclose(results[0], results[1], atol=1e-4 * float(results[0].abs().max()))
        except (RuntimeError, ValueError, TypeError, AttributeError):  # its layers are called in another way
            self.packed = False
        self.model.train(training)


@contextmanager
def _gradient_by_rows(lookup: Any) -> Iterator[None]:
    """On a CPU, add just the rows used to the embedding's gradient, instead of a whole new vocabulary matrix.

    It pays most if the loop keeps that gradient's memory, with `zero_grad(set_to_none=False)`.
    """
    trained_on_cpu = type(lookup) is nn.Embedding and lookup.weight.is_cpu and lookup.weight.requires_grad
    if not (trained_on_cpu and lookup.training):
        yield
        return
    if lookup.weight.grad is None:
        lookup.weight.grad = torch.zeros_like(lookup.weight)  # added to this, a sparse gradient ends up dense
    was_sparse, lookup.sparse = lookup.sparse, True
    try:
        yield
    finally:
        lookup.sparse = was_sparse


@contextmanager
def _layers_on_lanes(model: Any, batch: Batch) -> Iterator[None]:
    """Run only the layers on packed lanes. Embeddings, pooling and the head keep their padded rows, unchanged."""

    def move(hidden: Tensor, places: Tensor) -> Tensor:
        return hidden.flatten(0, 1).index_select(0, places.flatten()).view(*places.shape, -1)

    def pack(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        hidden = move(args[0] if args else kwargs["hidden_states"], batch["to_lanes"])
        mask = lane_mask(batch["owners"], batch["owners"], causal=False, dtype=hidden.dtype)
        return (), kwargs | {"hidden_states": hidden, "attention_mask": mask}

    def unpack(module: nn.Module, args: Any, output: Any) -> None:
        output.last_hidden_state = move(output.last_hidden_state, batch["to_rows"])

    layers = getattr(model.base_model, LAYER_STACKS[model.config.model_type])
    with layers.register_forward_pre_hook(pack, with_kwargs=True), layers.register_forward_hook(unpack):
        yield
