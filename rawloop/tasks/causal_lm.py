"""The summed loss of a causal language model, on packed rows, with logits only where there is a target."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from rawloop.batches import Batch, to_device
from rawloop.data.cache import Rows
from rawloop.errors import UsageError
from rawloop.loss import IGNORE, token_losses, vocab_loss
from rawloop.run.flags import RecipeFlags
from rawloop.run.models import new_or_pretrained, positions_of
from rawloop.tasks.buckets import pad_column, pad_inputs
from rawloop.tasks.head import has_plain_head, head_bias, skip_head, tolerance
from rawloop.tasks.lanes import EMPTY, fill_lanes, lane_mask, lay_out


def load_language_model(
    args: RecipeFlags, config: Any, tokenizer: Any, *, dtype: Any = torch.float32, kind: Any = AutoModelForCausalLM
) -> Any:
    """Return the model, set to stop generating at every token that training teaches it to end with."""
    model = new_or_pretrained(kind, args, config, dtype=dtype)
    stops = [tokenizer.eos_token_id, getattr(config, "eos_token_id", None), model.generation_config.eos_token_id]
    stops = [token for item in stops for token in (item if isinstance(item, list) else [item]) if token is not None]
    model.generation_config.eos_token_id = list(dict.fromkeys(stops)) or None
    if model.generation_config.pad_token_id is None:
        model.generation_config.pad_token_id = pad_id(tokenizer)
    model.generation_config._from_model_config = False
    return model


def pad_id(tokenizer: Any) -> int:
    """Any token will do: padding is masked by position, never by its number, so it may equal EOS."""
    return next(token for token in (tokenizer.pad_token_id, tokenizer.eos_token_id, 0) if token is not None)


class CausalLoss(nn.Module):
    """Returns a micro-batch's summed loss; in evaluation, one sum for each row. Wrap this in DDP or FSDP."""

    def __init__(self, model: Any, *, cap: float | None = None) -> None:
        """Build it before sharding. In training, no token's loss counts for more than `cap`."""
        super().__init__()
        self.cap = cap
        self.model, config = model, model.config.get_text_config()
        self.lane_limit = positions_of(config)
        # A ready-made mask spares transformers a host read, but would hide a window that only it knows about.
        self.own_mask = not any(getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size"))
        self.packed = self.chunked = False
        self._probe()

    def collate(self, data: Rows, rows: list[int]) -> Batch:
        """Return the batch for these rows of `input_ids` and `labels`; for no rows, a filler of zero weight."""
        return self._collate([data["input_ids"][row] for row in rows], [data["labels"][row] for row in rows])

    def weight(self, data: Rows, rows: Sequence[int]) -> float:
        """Return the number of targets in these rows: what their summed loss is to be divided by."""
        return sum(int(data["targets"][row][0]) for row in rows)

    def forward(self, batch: Batch) -> Tensor:
        if self.training:
            return self.hidden_and_loss(batch)[1]
        losses = self.hidden_and_loss(batch, each=True)[1]
        return losses.new_zeros(batch["rows"]).index_add_(0, batch["target_rows"], losses)

    def hidden_and_loss(self, batch: Batch, *, each: bool = False) -> tuple[Tensor, Tensor]:
        """Return what the head reads at each target, and the loss: summed, or without gradients for `each`."""
        picked, labels = batch["picked"], batch["labels"]
        if self.chunked:
            with skip_head(self.model) as operands:
                self._logits(batch)
            hidden = operands[0].flatten(0, 1).index_select(0, picked)
            loss_of = token_losses if each else partial(vocab_loss, cap=self.cap)
            return hidden, loss_of(hidden, operands[1], labels, bias=head_bias(self.model))

        # The model caps or scales its logits, so it must compute them itself; but only at the targets.
        seen: list[Tensor] = []

        def only_targets(module: nn.Module, inputs: tuple[Tensor]) -> Tensor:
            seen.append(inputs[0].flatten(0, 1).index_select(0, picked))
            return seen[0][None]

        with self.model.get_output_embeddings().register_forward_pre_hook(only_targets):
            logits = self._logits(batch)[0].float()
        losses = nn.functional.cross_entropy(logits, labels, reduction="none")
        return seen[0], losses if each else losses.clamp(max=self.cap or torch.inf).sum()

    def collate_padded(self, data: Rows, rows: Sequence[int], shape: tuple[int, int]) -> Batch:
        """Return a batch of exactly this shape, in which each position is labelled with the next token."""
        labels = pad_column(data["labels"], rows, shape, IGNORE, start=1)
        return pad_inputs(data, rows, shape, self.model.config) | {"labels": labels}

    def padded(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the summed loss of a `collate_padded` batch, and each row's part of it. No shape depends on data."""
        logits = self.model(batch["input_ids"], attention_mask=batch["attention_mask"], use_cache=False).logits
        losses = nn.functional.cross_entropy(logits.flatten(0, 1).float(), batch["labels"].flatten(), reduction="none")
        return losses.sum(), losses.view_as(batch["labels"]).sum(1)

    def generate(self, prompts: Sequence[Sequence[int]], **options: Any) -> list[list[int]]:
        """Under FSDP every rank must call it."""
        return continue_prompts(self.model, prompts, **options)

    def _collate(self, tokens: list[Any], labels: list[Any]) -> Batch:
        rows = len(tokens)
        # Position t predicts label t + 1, so whatever follows a row's last target, that token included, is not needed.
        ends = [int(np.flatnonzero(np.asarray(row) != IGNORE)[-1]) for row in labels]
        tokens = [row[:end] for row, end in zip(tokens, ends, strict=True)] or [[0]]
        labels = [row[1 : end + 1] for row, end in zip(labels, ends, strict=True)] or [[IGNORE]]
        lanes = [[row] for row in range(len(tokens))]
        if self.packed:
            lanes = fill_lanes(np.array([[len(row)] for row in tokens]), self.lane_limit)
        input_ids, owners, positions = lay_out(tokens, lanes, 0)
        wanted = lay_out(labels, lanes, IGNORE)[0].flatten()
        picked = (wanted != IGNORE).nonzero().flatten()
        batch = {"input_ids": input_ids, "picked": picked, "labels": wanted[picked]}
        if len(lanes) < len(tokens):  # with one row a lane, the padding follows it and is never seen
            batch |= {"owners": owners, "position_ids": positions}
        return batch | {"target_rows": owners.flatten()[picked], "rows": rows, "targets": len(picked)}

    def _logits(self, batch: Batch) -> Tensor:
        # With a cache, transformers would not notice that positions restart, and rows would see each other.
        inputs = {"input_ids": batch["input_ids"], "use_cache": False}
        if "owners" in batch:
            inputs["position_ids"] = batch["position_ids"]
            if self.own_mask:
                inputs["attention_mask"] = lane_mask(
                    batch["owners"], batch["owners"], causal=True, dtype=self.model.dtype
                )
        return self.model(**inputs).logits

    @torch.no_grad()
    def _probe(self) -> None:
        """Pack rows only if each then gets the logits that it gets alone."""
        training = self.model.training
        self.model.eval()

        def logits(*rows: list[int]) -> Tensor:
            return self._logits(to_device(self._collate(list(rows), list(rows)), self.model.device))[0]

        first, second = [4, 5, 6, 7, 8], [9, 7, 5, 4]
        alone = torch.cat([logits(first), logits(second)])
        # In 16 bits a leak can hide in rounding, so it is also sought by changing what should not be seen.
        if not torch.allclose(logits([*first[:2], 9, 9, 9])[:2], alone[:2], atol=1e-4 * float(alone.abs().max())):
            raise UsageError(f"{type(self.model).__name__} lets tokens see later ones: it is not a causal model.")
        self.chunked = has_plain_head(self.model, lambda: logits(first)[None])
        self.packed = True
        try:
            together, other = logits(first, second), logits(first[::-1], second)
            isolated = torch.allclose(together[4:], other[4:], atol=1e-4 * float(alone.abs().max()))
            self.packed = isolated and torch.allclose(together, alone, atol=4 * tolerance(alone))
        except (RuntimeError, ValueError, TypeError, IndexError):  # it takes no positions, or no ready-made mask
            self.packed = False
        self.model.train(training)


def continue_prompts(model: Any, prompts: Sequence[Sequence[int]], **options: Any) -> list[list[int]]:
    """Generate from prompts of any lengths. Return the new tokens of each, up to and with the one that stopped it."""
    config = model.generation_config
    backwards = [list(prompt)[::-1] for prompt in prompts]
    tokens, owners, _ = lay_out(backwards, [[row] for row in range(len(prompts))], config.pad_token_id or 0)
    inputs = to_device({"input_ids": tokens.flip(1), "attention_mask": (owners != EMPTY).flip(1).long()}, model.device)
    stops = np.atleast_1d(config.eos_token_id).tolist()
    room = positions_of(model.config) - tokens.shape[1]
    if room < 1:
        raise UsageError(f"A prompt of {tokens.shape[1]} tokens fills all of this model's positions.")
    options |= {"max_new_tokens": min(options["max_new_tokens"], room), "max_length": None}
    rows = model.generate(**inputs, **options)[:, tokens.shape[1] :].tolist()
    return [row[: next((at + 1 for at, token in enumerate(row) if token in stops), len(row))] for row in rows]


def prompt_tokens(text: str, tokenizer: Any) -> list[int]:
    r"""Tokenise a prompt from the command line, where `\n` is a line break. An empty one is just BOS."""
    start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    tokens = tokenizer(text.replace("\\n", "\n"), verbose=False)["input_ids"]
    if tokens[-1:] == [tokenizer.eos_token_id] and not text.endswith(tokenizer.eos_token):
        tokens.pop()  # added by the tokenizer, and it would end the text before it began
    return tokens or [start]
