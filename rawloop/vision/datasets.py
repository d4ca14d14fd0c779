"""From the flags to the rows of each dataset with images, and to the processor that reads them."""

from itertools import chain
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoProcessor

from rawloop.data.cache import Rows, short_hash
from rawloop.data.media import media_folder
from rawloop.data.mixing import for_each_source
from rawloop.errors import UsageError, say
from rawloop.models.resizing import ask_for_vocabulary
from rawloop.run.datasets import Dataset, each, mix_splits
from rawloop.run.flags import data_sources
from rawloop.run.imports import build
from rawloop.run.models import from_pretrained, length_limit
from rawloop.run.tokenizer import scratch_shape
from rawloop.samples import pictures
from rawloop.text import lm_data
from rawloop.text.chat.flags import add_stop_tokens
from rawloop.text.chat.template import PLAIN_IMAGE_TEMPLATE, ChatTemplate
from rawloop.text.own_rows import own_items
from rawloop.text.tokenizing import texts_in
from rawloop.vision.batches import Mix, OwnRows
from rawloop.vision.data import read_chats, tokenize
from rawloop.vision.flags import DatasetFlags, VisionFlags, dataset_flags
from rawloop.vision.scratch_llava import new_config_and_processor

DEFAULT_MAX_LENGTH = 2048
Split = tuple[Rows, Path]  # examples, and the folder where their images' paths start


def load_data(args: VisionFlags) -> tuple[Any, Any, Any, Any]:
    """Return the training and evaluation mixes (either may be None), the processor and the model's config."""
    named = dataset_flags(args)
    named = named or {name: DatasetFlags(path, weight=weight) for name, path, weight in pictures.build_sample()}
    datasets = each(lambda flags: Dataset(flags, () if flags.collator else data_sources(flags)), named)
    splits = each(_read_splits, datasets)
    config, processor = _config_and_processor(args, [split[0] for pair in splits.values() for split in pair if split])

    def rows_of(flags: DatasetFlags, pair: list[Split | None]) -> list[Any]:
        if flags.collator:
            return _own_rows(flags, processor)
        limit = length_limit(args, config, DEFAULT_MAX_LENGTH)
        both = [tokenize(*split, processor, limit, args.control_strings) if split else None for split in pair]
        ask_for_vocabulary(config, processor.tokenizer, max(int(one["input_ids"].values.max()) for one in both if one))
        return both

    rows = each(rows_of, named, splits)
    if args.do_train and not any(train for train, _ in rows.values()):
        raise UsageError("No dataset has a data_path or a train_dataset to train on.")
    return *mix_splits(args, datasets, rows, Mix), processor, config


@for_each_source
def preview(mix: Any, processor: Any) -> None:
    """Print a few rows of each dataset as the model will see them."""
    if isinstance(mix, OwnRows):
        batch = mix.collator([mix.items[0]])
        shapes = ", ".join(f"{key} {getattr(value, 'shape', value)}" for key, value in batch.items())
        say(f"{mix.summary()}; the first: {shapes}")
    else:
        lm_data.preview(mix, processor.tokenizer)


def _read_splits(dataset: Dataset) -> list[Split | None]:
    flags: DatasetFlags = dataset.flags
    return [(read_chats(one, flags), media_folder(one, flags.image_folder)) if one else None for one in dataset.sources]


def _config_and_processor(args: VisionFlags, examples: list[Rows]) -> tuple[Any, Any]:
    """Return the named model's, or new ones fitted to the examples. A model that is all the user's has neither."""
    if not args.model_name_or_path:
        if args.own_model:
            return None, None
        texts = chain.from_iterable(map(texts_in, examples))
        return new_config_and_processor(texts, args.scratch_vocab_size, **scratch_shape(args))

    options = args.processor or {}
    config, processor = from_pretrained(AutoConfig, args), from_pretrained(AutoProcessor, args, **options)
    if not hasattr(processor, "image_processor") or config.is_encoder_decoder:
        raise UsageError(f"--model_name_or_path: {config.model_type} is not a decoder that reads images and text.")
    for name in options:
        if not any(hasattr(part, name) for part in (processor, processor.image_processor, processor.tokenizer)):
            raise UsageError(f"--processor: {type(processor).__name__} has no option {name}.")
    if processor.tokenizer.pad_token is None:
        processor.tokenizer.pad_token = processor.tokenizer.eos_token
    if not processor.chat_template:
        say("The processor has no chat template: using a plain one, which is saved with the model.")
        image_token = str(getattr(processor, "image_token", "<image>"))
        processor.chat_template = PLAIN_IMAGE_TEMPLATE.replace("<image>", image_token)
    if examples:
        add_stop_tokens(config, ChatTemplate(processor.tokenizer, processor))
    return config, processor


def _own_rows(flags: DatasetFlags, processor: Any) -> list[OwnRows | None]:
    offered = {"processor": processor, "tokenizer": getattr(processor, "tokenizer", None)}

    def rows(spec: dict[str, Any] | None, flag: str, path: str | None) -> OwnRows | None:
        if not spec:
            return None
        items = own_items(spec, flag, path, **offered)
        collator = build(flags.collator or {}, "collator", **offered)
        return OwnRows(items, collator, short_hash([spec, flags.collator, len(items)]))

    return [
        rows(flags.train_dataset, "train_dataset", flags.data_path),
        rows(flags.eval_dataset, "eval_dataset", flags.eval_data_path),
    ]
