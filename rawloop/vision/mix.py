"""A mix of datasets with images, and how a step's rows are cut so that every rank runs the same parts of the model."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoProcessor

from rawloop.batches import Batch, cut_step
from rawloop.data import mixing
from rawloop.data.cache import Rows, short_hash
from rawloop.data.media import media_folder
from rawloop.data.prepare import spread
from rawloop.errors import UsageError, say
from rawloop.models.resizing import ask_for_vocabulary
from rawloop.run.flags import data_sources
from rawloop.run.imports import build
from rawloop.run.mixing import Dataset, mix_splits
from rawloop.run.models import from_pretrained, length_limit
from rawloop.run.tokenizer import scratch_shape
from rawloop.samples import pictures
from rawloop.text import lm_data
from rawloop.text.chat.encoding import restored
from rawloop.text.chat.render import stop_tokens
from rawloop.text.chat.template import PLAIN_IMAGE_TEMPLATE
from rawloop.vision.data import read_chats, template_of, tokenize
from rawloop.vision.flags import DatasetFlags, VisionFlags
from rawloop.vision.scratch_llava import new_config_and_processor

TEXT, IMAGES, FIRST_OWN_KIND = 0, 1, 2
DEFAULT_MAX_LENGTH = 2048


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


def load_data(args: VisionFlags) -> tuple[Any, Any, Any, Any]:
    """Return the training and evaluation mixes (either may be None), the processor and the model's config."""
    datasets = args.sources() or {
        name: DatasetFlags(path, weight=weight) for name, path, weight in pictures.build_sample()
    }
    chats = {
        name: [
            source and (read_chats(source, flags), media_folder(source, flags.image_folder))
            for source in data_sources(flags)
        ]
        for name, flags in datasets.items()
        if not flags.collator
    }
    read = [split[0] for splits in chats.values() for split in splits if split]
    config: Any = None
    processor: Any = None
    if args.model_name_or_path:
        config, processor = (
            from_pretrained(AutoConfig, args),
            from_pretrained(AutoProcessor, args, **args.processor or {}),
        )
        _prepare_processor(config, processor, args.processor or {}, has_chats=bool(read))
    elif not args.own_model:
        texts = (
            turn["content"] for rows in read for row in spread(rows, 100_000)["messages"] for turn in restored(row)[0]
        )
        config, processor = new_config_and_processor(texts, args.scratch_vocab_size, **scratch_shape(args))

    def splits_of(name: str, flags: DatasetFlags) -> list[Any]:
        if flags.collator:
            own = {"train_dataset": flags.data_path, "eval_dataset": flags.eval_data_path}
            return [_own_rows(name, flags, part, path, processor) for part, path in own.items()]
        limit = length_limit(args, config, DEFAULT_MAX_LENGTH)
        pair: list[Any] = [split and tokenize(*split, processor, limit, args.control_strings) for split in chats[name]]
        ask_for_vocabulary(
            config, processor.tokenizer, max(int(rows["input_ids"].values.max()) for rows in pair if rows)
        )
        return pair

    splits = {name: splits_of(name, flags) for name, flags in datasets.items()}
    if args.do_train and not any(train for train, _ in splits.values()):
        raise UsageError("No dataset has a data_path or a train_dataset to train on.")
    named = {name: Dataset(flags, ()) for name, flags in datasets.items()}
    return *mix_splits(args, named, splits, Mix), processor, config


def preview(mix: Mix, processor: Any) -> None:
    """Print a few rows of each dataset as the model will see them."""
    for name, source in mixing.sources_of(mix).items():
        say(f"\n=== {name} ===")
        if isinstance(source, Rows):
            lm_data.preview(source, processor.tokenizer)
        else:
            batch = source.collator([source.items[0]])
            shapes = ", ".join(f"{key} {getattr(value, 'shape', value)}" for key, value in batch.items())
            say(f"{source.summary()}; the first: {shapes}")


def _prepare_processor(config: Any, processor: Any, options: dict[str, Any], *, has_chats: bool) -> None:
    if not hasattr(processor, "image_processor") or config.is_encoder_decoder:
        raise UsageError(f"--model_name_or_path: {config.model_type} is not a decoder that reads images and text.")
    if unknown := [
        key
        for key in options
        if not any(hasattr(part, key) for part in (processor, processor.image_processor, processor.tokenizer))
    ]:
        raise UsageError(f"--processor: {type(processor).__name__} has no option {unknown[0]}.")
    if processor.tokenizer.pad_token is None:
        processor.tokenizer.pad_token = processor.tokenizer.eos_token
    if not processor.chat_template:
        say("The processor has no chat template: using a plain one, which is saved with the model.")
        processor.chat_template = PLAIN_IMAGE_TEMPLATE.replace(
            "<image>", str(getattr(processor, "image_token", "<image>"))
        )
    if has_chats:  # the export must stop where replies are taught to end
        config.eos_token_id = stop_tokens(template_of(processor))[0]


def _own_rows(name: str, flags: DatasetFlags, part: str, path: str | None, processor: Any) -> OwnRows | None:
    if not (spec := getattr(flags, part)):
        return None
    offered = {"processor": processor, "tokenizer": getattr(processor, "tokenizer", None)}
    torch.manual_seed(0)  # a dataset that draws random numbers must be the same on every rank and restart
    items = build(spec, part, **offered, **({"path": path} if path else {}))
    if not hasattr(items, "__len__") or not len(items):
        raise UsageError(f"datasets.{name}: {part} must have a length and at least one item.")
    return OwnRows(
        items, build(flags.collator or {}, "collator", **offered), short_hash([spec, flags.collator, len(items)])
    )
