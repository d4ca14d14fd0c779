"""The summed loss of an encoder-decoder, on batches without padding and without a full matrix of logits."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rawloop.batches import Batch, to_device
from rawloop.data.cache import Rows
from rawloop.loss import vocab_loss
from rawloop.run.models import positions_of
from rawloop.tasks.head import has_plain_head, head_bias, skip_head
from rawloop.tasks.lanes import EMPTY, fill_lanes, lane_mask, lay_out

# Families whose tokens meet only through plain attention. A sliding window or a convolution would see past the
# masks, on rows too long for a quick probe to show it, so any other family gets one row a lane.
PACKABLE = ("mbart", "bart", "marian", "pegasus", "t5", "mt5")


def decoder_start(model: Any, labels: Sequence[int]) -> int:
    """Return the token that the model itself would put before `labels`; for mBART that is their last one."""
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):
        return int(model.prepare_decoder_input_ids_from_labels(labels=torch.tensor([list(labels)]))[0, 0])
    return model.config.decoder_start_token_id


class Seq2SeqLoss(nn.Module):
    """Returns a micro-batch's summed loss. Wrap this in DDP or FSDP, and save the `model` inside it."""

    def __init__(self, model: Any, *, pad_id: int, start_id: int, label_smoothing: float = 0.0) -> None:
        super().__init__()
        self.model, self.pad_id, self.start_id, self.label_smoothing = model, pad_id, start_id, label_smoothing
        self.lane_limit = positions_of(model.config)
        self.packed = self.chunked = False
        self._probe()

    def collate(self, data: Rows, rows: list[int]) -> Batch:
        """Return the batch for these rows of `input_ids` and `labels`; for no rows, a filler of zero weight."""
        return self._collate([data["input_ids"][row] for row in rows], [data["labels"][row] for row in rows])

    def forward(self, batch: Batch) -> Tensor:
        # Evaluation reports the plain cross-entropy, which can be compared across smoothing factors.
        smoothing = self.label_smoothing if self.training else 0.0
        if not self.chunked:
            logits = self._logits(batch).flatten(0, 1).index_select(0, batch["picked"]).float()
            return nn.functional.cross_entropy(logits, batch["labels"], reduction="sum", label_smoothing=smoothing)
        with skip_head(self.model) as operands:
            self._logits(batch)
        hidden, weight = operands
        hidden = hidden.flatten(0, 1).index_select(0, batch["picked"])
        return vocab_loss(hidden, weight, batch["labels"], bias=head_bias(self.model), label_smoothing=smoothing)

    def generate(self, sources: Sequence[Sequence[int]], **options: Any) -> Tensor:
        """Pad the sources and generate. Given none it runs a filler, because under FSDP every rank must take part."""
        sources = sources or [[self.start_id]]
        tokens, owners, _ = lay_out(sources, [[row] for row in range(len(sources))], self.pad_id)
        inputs = to_device({"input_ids": tokens, "attention_mask": (owners != EMPTY).long()}, self.model.device)
        return self.model.generate(**inputs, **options)

    def _collate(self, sources: list[Any], targets: list[Any]) -> Batch:
        rows, count = len(targets), sum(map(len, targets))
        sources, targets = sources or [[self.start_id]], targets or [[self.start_id]]
        lanes = [[row] for row in range(len(sources))]
        if self.packed:
            lanes = fill_lanes(np.array([[*map(len, sources)], [*map(len, targets)]]).T, self.lane_limit)
        input_ids, source_owners, source_positions = lay_out(sources, lanes, self.pad_id)
        labels, target_owners, target_positions = lay_out(targets, lanes, self.pad_id)
        decoder_input_ids = torch.where(target_positions == 0, self.start_id, labels.roll(1, dims=1))
        # Found here, on the host: selecting by mask on the device would make the host wait for it.
        picked = (target_owners != EMPTY).flatten().nonzero().flatten()[:count]
        return {
            "input_ids": input_ids,
            "source_owners": source_owners,
            "source_positions": source_positions,
            "decoder_input_ids": decoder_input_ids,
            "target_owners": target_owners,
            "target_positions": target_positions,
            "picked": picked,
            "labels": labels.flatten()[picked],
            "rows": rows,
            "targets": count,
        }

    def _logits(self, batch: Batch) -> Tensor:
        sources, targets = batch["source_owners"], batch["target_owners"]
        decoding = {"decoder_input_ids": batch["decoder_input_ids"], "use_cache": False}
        if not self.packed:
            return self.model(input_ids=batch["input_ids"], attention_mask=(sources != EMPTY).long(), **decoding).logits
        mask = partial(lane_mask, dtype=self.model.dtype)
        encoder, decoder = self.model.get_encoder(), self.model.get_decoder()
        # The encoder is called apart because the stock forward gives one mask to both self- and cross-attention.
        with _restart_positions({encoder: batch["source_positions"], decoder: batch["target_positions"]}):
            encoded = encoder(input_ids=batch["input_ids"], attention_mask=mask(sources, sources, causal=False))
            return self.model(
                encoder_outputs=encoded,
                attention_mask=mask(targets, sources, causal=False),
                decoder_attention_mask=mask(targets, targets, causal=True),
                **decoding,
            ).logits

    @torch.no_grad()
    def _probe(self) -> None:
        """Switch on each shortcut only if it reproduces this model's own logits."""
        training = self.model.training
        self.model.eval()

        def logits(sources: list[list[int]], targets: list[list[int]]) -> Tensor:
            batch = to_device(self._collate(sources, targets), self.model.device)
            return self._logits(batch).flatten(0, 1)[batch["picked"]]

        first, second = ([4, 5, 6], [7, 8]), ([9, 5], [6, 4, 7])
        batch = to_device(self._collate([first[0]], [first[1]]), self.model.device)
        self.chunked = has_plain_head(self.model, lambda: self._logits(batch))
        if self.model.config.model_type in PACKABLE:
            alone = torch.cat([logits([source], [target]) for source, target in (first, second)])
            self.packed = True
            try:
                together = logits([first[0], second[0]], [first[1], second[1]])
                self.packed = torch.allclose(together, alone, atol=1e-4 * float(alone.abs().max()))
            except (RuntimeError, ValueError, IndexError):  # an attention kernel that takes no ready-made mask
                self.packed = False
        self.model.train(training)


@contextmanager
def _restart_positions(positions: dict[nn.Module, Tensor]) -> Iterator[None]:
    """Count positions from the start of each row, not of its lane. Relative positions (T5) need nothing."""

    def reorder(wanted: Tensor, module: nn.Module, inputs: Any, in_lane_order: Tensor) -> Tensor:
        # An embedding lookup, because indexing sums its gradient in no fixed order on several threads.
        return nn.functional.embedding(wanted, in_lane_order.reshape(-1, *in_lane_order.shape[-2:])[0])

    with ExitStack() as hooks:
        for stack, wanted in positions.items():
            if isinstance(table := getattr(stack, "embed_positions", None), nn.Module):
                hooks.enter_context(table.register_forward_hook(partial(reorder, wanted)))
        yield
