"""DIRECTOR (Arora et al., 2022): a second head that says, for each next token, how likely it leads to class 1."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from rawloop.batches import Batch
from rawloop.data.cache import Rows
from rawloop.data.columns import Column
from rawloop.data.labels import as_label, class_number
from rawloop.data.prepare import as_text, converted_rows, hold_out, spread
from rawloop.data.records import Source
from rawloop.loss import IGNORE, rows_per_chunk
from rawloop.recipes.samples import reviews
from rawloop.run.flags import SampleFlags, TrainingFlags, data_sources
from rawloop.run.models import load_named, positions_of
from rawloop.run.settings import flag
from rawloop.tasks.buckets import pad_column
from rawloop.tasks.causal_lm import CausalLoss
from rawloop.tasks.lm_data import tokenize
from rawloop.tasks.scratch_text import config_and_tokenizer
from rawloop.tasks.steering import director_decoding

TERMS = ("lm_loss", "class_loss", "norm_loss")
METRICS = [f"eval_{name}" for name in ("loss", *TERMS)]


@dataclass
class DirectorFlags(SampleFlags, TrainingFlags):
    text_column: str | None = flag(None, "A name, a dotted name or a number counted from 0. By default text.")
    label_column: str | None = flag(None, "The class, 0 or 1. By default label or class.")
    label_names: tuple[str, ...] = flag((), "The two classes in order, if the data has names.", fixed=True)
    director_gamma_train: float = flag(0.2, "The weight of the class loss.", fixed=True, low=0)
    director_frozen: bool = flag(False, "Train only the new head.", fixed=True)
    director_gamma_generate: float = flag(5.0, "How hard the logged samples are steered.", low=0)
    director_eval_classifier: str | None = flag(None, "A classifier that gives each sample's probability of class 1.")


def load_data(args: DirectorFlags) -> tuple[Any, Any, Any, Any]:
    """Return the training and evaluation rows (either may be None), the tokenizer and the model's config."""
    splits = [_read(source, args) if source else None for source in data_sources(args, sample=reviews.numbered_texts)]
    examples = spread(next(filter(None, splits)), 100_000)["example"]
    config, tokenizer = config_and_tokenizer(args, (json.loads(row)[0][0] for row in examples), decoder=True)
    train, valid = (split and tokenize("text", split, args, tokenizer, config) for split in splits)
    if train and valid is None:
        train, valid = hold_out(train, args.eval_fraction)
    return train, valid, tokenizer, config


def _read(source: Source, args: DirectorFlags) -> Rows:
    def convert(record: dict[str, Any], where: str) -> dict[str, Any] | str:
        text, label = as_text(record["text"], "text", where), as_label(record["label"], where)
        if not text or not label:
            return "dropped for an empty text or label"
        number = class_number(label, args.label_names or ("0", "1"), where)
        return {"example": json.dumps([[text, True, True]], ensure_ascii=False), "class": [number]}

    columns = {"text": Column("text_column", args.text_column, ("text", "document", "sentence"))}
    columns["label"] = Column("label_column", args.label_column, ("label", "class"))
    return converted_rows(source, columns, convert, ["director", args.label_names])


def load_judge(name: str) -> Callable[[str], float]:
    """Return a function that gives a text's probability of class 1 under the named classifier, on the CPU."""
    model = load_named(AutoModelForSequenceClassification, name, "director_eval_classifier")
    tokenizer = load_named(AutoTokenizer, name, "director_eval_classifier")

    def judge(text: str) -> float:
        inputs = tokenizer(text or " ", truncation=True, max_length=positions_of(model.config), return_tensors="pt")
        return float(model(**inputs).logits.softmax(-1)[0, 1])

    return judge


class DirectorLoss(nn.Module):
    """Returns a micro-batch's summed total loss, and each row's three terms. Wrap this in DDP or FSDP.

    Every term is a mean over the same targets, so one divisor serves all three.
    """

    def __init__(self, model: Any, head: nn.Linear, *, gamma: float, frozen: bool) -> None:
        super().__init__()
        self.language, self.head, self.gamma = CausalLoss(model), head, gamma
        model.requires_grad_(not frozen)

    def collate(self, data: Rows, rows: list[int]) -> Batch:
        batch = self.language.collate(data, rows)
        classes = torch.tensor([data["class"][row][0] for row in rows], dtype=torch.float32)
        return batch | {"classes": classes[batch["target_rows"]]}

    def weight(self, data: Rows, rows: Sequence[int]) -> float:
        return self.language.weight(data, rows)

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The terms are `(rows, 3)` in evaluation, and summed to `(1, 3)` in training."""
        hidden, language = self.language.hidden_and_loss(batch, each=not self.training)
        size = rows_per_chunk(self.head.weight)
        chunks = zip(hidden.split(size), batch["labels"].split(size), batch["classes"].split(size), strict=True)
        # Recomputed in the backward pass, so that only one chunk of this head's logits exists at a time.
        terms = torch.cat([checkpoint(self._head_terms, *chunk, use_reentrant=False) for chunk in chunks])
        if self.training:
            terms = torch.cat([language[None], terms.sum(0)])[None]
        else:
            terms = torch.cat([language[:, None], terms], dim=1)
            terms = terms.new_zeros(batch["rows"], 3).index_add_(0, batch["target_rows"], terms)
        return self.total(terms.sum(0)), terms.detach()

    def collate_padded(self, data: Rows, rows: Sequence[int], shape: tuple[int, int]) -> Batch:
        classes = pad_column(data["class"], rows, (shape[0], 1), 0)
        return self.language.collate_padded(data, rows, shape) | {"class": classes}

    def padded(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the summed loss of a `collate_padded` batch, and each row's terms. No shape depends on data."""
        hidden, labels = [], batch["labels"]
        vocabulary_head = self.language.model.get_output_embeddings()
        with vocabulary_head.register_forward_pre_hook(lambda module, inputs: hidden.append(inputs[0])):
            _, language = self.language.padded(batch)
        classes = batch["class"].float().expand_as(labels)
        terms = self._head_terms(hidden[0].flatten(0, 1), labels.flatten().clamp(min=0), classes.flatten())
        terms = (terms.view(*labels.shape, 2) * (labels != IGNORE)[..., None]).sum(1)
        terms = torch.cat([language[:, None], terms], dim=1)
        return self.total(terms.sum(0)), terms.detach()

    def total(self, terms: Tensor) -> Tensor:
        language, class_loss, norm_loss = terms
        return language + self.gamma * class_loss + norm_loss

    def score(self, terms: list[list[float]], valid: Rows) -> tuple[dict[str, float], list[dict[str, Any]]]:
        """Return the metrics and each row's own terms, given each row's summed terms."""
        sums, counts = torch.tensor(terms, dtype=torch.float64), valid["targets"].scalars().tolist()
        means = sums.sum(0) / sum(counts)
        metrics = dict(zip(METRICS, [float(self.total(means)), *means.tolist()], strict=True))
        return metrics, [
            {"row": row, "targets": count, **dict(zip(TERMS, (sums[row] / count).tolist(), strict=True))}
            for row, count in enumerate(counts)
        ]

    def generate(self, prompts: Sequence[Sequence[int]], *, toward: int, gamma: float, **options: Any) -> Any:
        """Under FSDP every rank must call it."""
        with director_decoding(self.language.model, self.head, toward=toward, gamma=gamma) as processors:
            return self.language.generate(prompts, logits_processor=processors, **options)

    def _head_terms(self, hidden: Tensor, targets: Tensor, classes: Tensor) -> Tensor:
        logits = self.head(hidden).float()
        at_target = logits.gather(1, targets[:, None])[:, 0]
        class_loss = nn.functional.binary_cross_entropy_with_logits(at_target, classes, reduction="none")
        # Tokens that did not occur are pulled toward "no opinion".
        others = (logits.sigmoid() - 0.5).square().sum(1) - (at_target.sigmoid() - 0.5).square()
        return torch.stack([class_loss, others / (logits.shape[1] - 1)], dim=1)
