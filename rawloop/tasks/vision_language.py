"""The summed loss of a model that reads images and text, whether stock or the user's own, and its stages."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModelForImageTextToText

from rawloop.batches import Batch, seed_step, to_device
from rawloop.errors import UsageError, say
from rawloop.loss import IGNORE, rows_per_chunk
from rawloop.optim import decay_param_groups, freeze
from rawloop.run.imports import build
from rawloop.tasks.causal_lm import CausalLoss, load_language_model
from rawloop.tasks.lanes import lay_out
from rawloop.tasks.vision_data import images_of, process
from rawloop.tasks.vision_flags import VisionFlags
from rawloop.tasks.vision_mix import FIRST_OWN_KIND, TEXT, Mix, OwnRows


def load_model(args: VisionFlags, config: Any, processor: Any) -> Any:
    """Return the model with the stage's parts frozen, and say how much of it trains. Seed torch first."""
    if args.own_model:
        offered = {"config": config, "processor": processor, "tokenizer": getattr(processor, "tokenizer", None)}
        if not isinstance(model := build(args.own_model, "own_model", **offered), nn.Module):
            raise UsageError(f"--own_model must make an nn.Module, but made a {type(model).__name__}.")
    else:
        model = load_language_model(args, config, processor.tokenizer, kind=AutoModelForImageTextToText)
    freeze(model, ["*"] if args.train_only else args.freeze, keep=args.train_only)
    counts: dict[str, list[int]] = {}
    for name, weight in model.named_parameters():
        count = counts.setdefault(name.removeprefix("model.").split(".")[0], [0, 0])
        count[:] = count[0] + weight.numel() * weight.requires_grad, count[1] + weight.numel()
    if not any(trained for trained, _ in counts.values()):
        raise UsageError("--freeze leaves no parameter to train.")
    say("Trainable: " + "; ".join(f"{part} {trained:,} of {total:,}" for part, (trained, total) in counts.items()))
    return model


def param_groups(model: Any, args: VisionFlags) -> list[dict[str, Any]]:
    """Return the usual groups, or those of the model's own `param_groups()`. Call it after sharding."""
    if not hasattr(model, "param_groups"):
        return decay_param_groups(model, args.weight_decay, lr_scales=args.lr_scales)
    if args.lr_scales:
        raise UsageError("--lr_scales has no effect on a model with its own param_groups(). Leave it out.")
    groups = [
        {
            "params": [weight for weight in group["params"] if weight.requires_grad],
            "lr_scale": group.get("lr_scale", 1.0),
            "weight_decay": group.get("weight_decay", args.weight_decay * group.get("use_weight_decay", True)),
        }
        for group in model.param_groups()
    ]
    grouped = {weight for group in groups for weight in group["params"]}
    if left := [name for name, weight in model.named_parameters() if weight.requires_grad and weight not in grouped]:
        raise UsageError(f"The model's param_groups() leaves out {left[0]}, which is not frozen.")
    return [group for group in groups if group["params"]]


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
        chats = [json.loads(source["messages"][index]) for source, index in located]
        inputs = process(processor, chats, [images_of(*place) for place in located])
        each = [source["labels"][index] for source, index in located]
        whole, labels = inputs["input_ids"].shape, lay_out(each, [[row] for row in range(len(rows))], IGNORE)[0]
        inputs = {
            k: v[:, : labels.shape[1]] if getattr(v, "shape", ())[:2] == whole and "pixel" not in k else v
            for k, v in inputs.items()
        }
        if not torch.equal(inputs["input_ids"][labels != IGNORE], labels[labels != IGNORE]):
            raise UsageError("A row's tokens have changed since the run began. Was an image replaced?")
        inputs["labels"], targets = labels, float(mix.targets[rows].sum())
    return inputs | {"arguments": list(inputs), "targets": targets}


class _ImageTextLoss(CausalLoss):
    def collate_text(self, mix: Mix, rows: list[int]) -> Batch:
        located = [mix.locate(row) for row in rows]
        return self._collate(*([source[name][at] for source, at in located] for name in ("input_ids", "labels")))

    def _logits(self, batch: Batch) -> Tensor:
        if "arguments" not in batch:
            return super()._logits(batch)
        return self.model(**{name: batch[name] for name in batch["arguments"]}, use_cache=False).logits


class VisionLoss(nn.Module):
    """Returns a micro-batch's summed loss. Wrap this in DDP or FSDP.

    In evaluation it returns, for each row, its summed loss and how many of its targets were not the likeliest token
    (NaN where only the user's code knows).
    """

    def __init__(self, model: Any, processor: Any, *, stock: bool) -> None:
        super().__init__()
        # The model is registered once, under one of the two.
        self.language = _ImageTextLoss(model) if stock else None
        self.own = None if stock else model
        self.processor, self.packed = processor, self.language is not None and self.language.packed

    @property
    def model(self) -> Any:
        return self.own if self.language is None else self.language.model

    def collate(self, mix: Mix, rows: list[int], *, seed: int = 0, step: int = 0) -> Batch:
        """As `collate`; but a stock model gets its text rows packed, and logits only where there is a target."""
        if self.language is None or isinstance(mix.locate(rows[0])[0], OwnRows):
            return collate(mix, rows, self.processor, seed=seed, step=step) | {"rows": len(rows)}
        if mix.kinds[rows[0]] == TEXT:
            return self.language.collate_text(mix, rows)
        batch = collate(mix, rows, self.processor)
        batch["arguments"].remove("labels")
        wanted = nn.functional.pad(batch["labels"][:, 1:], (0, 1), value=IGNORE)
        picked = (wanted.flatten() != IGNORE).nonzero().flatten()
        places = {"picked": picked, "labels": wanted.flatten()[picked], "target_rows": picked // wanted.shape[1]}
        return batch | places | {"rows": len(rows)}

    def forward(self, batch: Batch) -> Tensor:
        if self.language is None or "target_rows" not in batch:
            output = self.model(**{name: batch[name] for name in batch["arguments"]})
            loss = output if isinstance(output, Tensor) else output.loss * batch["targets"]  # transformers' is a mean
            return loss if self.training else torch.stack([loss, torch.full_like(loss, torch.nan)])[None]
        hidden, losses = self.language.hidden_and_loss(batch, each=not self.training)
        if self.training:
            return losses
        head = self.model.get_output_embeddings()
        likeliest = torch.cat([head(rows).argmax(-1) for rows in hidden.split(rows_per_chunk(head.weight))])
        both = torch.stack([losses, (likeliest != batch["labels"]).float()], dim=1)
        return both.new_zeros(batch["rows"], 2).index_add_(0, batch["target_rows"], both)

    def generate(self, mix: Mix, row: int, max_new_tokens: int) -> dict[str, str]:
        """Answer a row's last question greedily. Under FSDP every rank must call it, with the same row."""
        source, index = mix.locate(row)
        messages = json.loads(source["messages"][index])
        last = max(at for at, turn in enumerate(messages) if turn["role"] == "assistant")
        images = images_of(source, index)[: sum(turn.get("images", 0) for turn in messages[:last])]
        inputs = to_device(process(self.processor, [messages[:last]], [images], ask=True), self.model.device)
        tokens = self.model.generate(**inputs, max_new_tokens=max_new_tokens, max_length=None, do_sample=False)
        text = self.processor.tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        return {"prompt": messages[last - 1]["content"], "text": text.strip(), "answer": messages[last]["content"]}


@torch.no_grad()
def sample_answers(summed_loss: VisionLoss, valid: Mix, args: VisionFlags) -> list[dict[str, Any]]:
    """Answer a few held-out questions, evenly spaced. Every rank must call it."""
    rows = [] if args.own_model else np.flatnonzero(valid.kinds < FIRST_OWN_KIND).tolist()
    count = min(args.num_samples, len(rows))
    summed_loss.eval()
    answers = [summed_loss.generate(valid, rows[at * len(rows) // count], args.max_new_tokens) for at in range(count)]
    summed_loss.train()
    return answers


def metric_names(valid: Mix | None, args: VisionFlags) -> list[str]:
    kinds = ["loss"] if args.own_model or (valid and valid.has_own) else ["loss", "accuracy"]
    return [
        f"eval_{prefix}{kind}"
        for prefix in ["", *(f"{name}/" for name in (valid.names if valid else ()))]
        for kind in kinds
    ]


def score(valid: Mix, outputs: list[list[float]], args: VisionFlags) -> tuple[dict[str, float], list[dict[str, Any]]]:
    """Return the metrics and the predictions, given each row's summed loss, wrong tokens and targets.

    A row with no wrong token is one that greedy decoding would answer exactly.
    """
    losses, wrong, targets = np.array(outputs).T
    parts = {"": np.ones(len(valid), bool)} | {f"{name}/": valid.source_of == at for at, name in enumerate(valid.names)}
    metrics = {}
    for prefix, chosen in parts.items():
        metrics[f"eval_{prefix}loss"] = float(losses[chosen].sum() / max(targets[chosen].sum(), 1))
        metrics[f"eval_{prefix}accuracy"] = float((wrong[chosen] == 0).mean())
    return {name: metrics[name] for name in metric_names(valid, args)}, [
        {"source": valid.names[valid.source_of[row]], "row": valid.locate(row)[1], "targets": int(count)}
        | {"loss": loss / max(count, 1), **({} if np.isnan(errors) else {"exact": errors == 0})}
        for row, (loss, errors, count) in enumerate(outputs)
    ]
