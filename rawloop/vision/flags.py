"""The vision-language recipe's settings."""

import dataclasses
import json
from dataclasses import dataclass
from functools import partial
from typing import Any

import yaml

from rawloop.errors import UsageError, import_extra
from rawloop.run.datasets import check_weights, each, entry_settings
from rawloop.run.flags import ModelFlags, SourceFlags, TrainingFlags, refuse_unused
from rawloop.run.settings import flag
from rawloop.text.own_rows import OwnItemFlags


@dataclass
class DatasetFlags(OwnItemFlags, SourceFlags):
    """One entry of `datasets`. As ordinary flags, these describe one more dataset, named "data"."""

    weight: float | None = flag(
        None, "Its share of the rows. Without weights, datasets are joined as they are.", low=1e-9
    )
    image_folder: str | None = flag(None, "Where its image paths start. By default beside the data.")
    image_column: str | None = flag(None, "The image's path, or a list of them. By default image or image_name.")
    question_column: str | None = flag(None, "By default question, prompt or instruction.")
    answer_column: str | None = flag(None, "By default answer, caption, completion, response or output.")
    prompt_format: str | None = flag(None, r"The question as a format, such as '{question}\nBe brief.'")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.prompt_format:
            refuse_unused(self, "beside --prompt_format", "question_column")
        if bool(self.collator) != bool(self.train_dataset or self.eval_dataset):
            raise UsageError("--collator goes with --train_dataset or --eval_dataset. Give both.")
        if self.collator:
            for_files = ("image_folder", "image_column", "question_column", "answer_column", "prompt_format")
            refuse_unused(self, "on your own dataset", *for_files, "eval_fraction", "encoding", "header")

    def is_given(self) -> bool:
        return bool(self.data_path or self.eval_data_path or self.collator)


DATASET_SECTION = [field.name for field in dataclasses.fields(DatasetFlags)]


@dataclass
class VisionModelFlags(ModelFlags):
    own_model: dict[str, Any] | None = flag(None, "Your own: {target: module.Class, argument: value}.", fixed=True)
    processor: dict[str, Any] | None = flag(None, "Options for it, such as {do_image_splitting: false}.", fixed=True)
    freeze: tuple[str, ...] = flag((), "Patterns for the names of parameters not to train.", fixed=True)
    train_only: tuple[str, ...] = flag((), "Or for the only ones to train.", fixed=True)
    lr_scales: dict[str, Any] | None = flag(None, "Factors on the rate: {'*vision*': 0.1}.", fixed=True)

    def starts_from_scratch(self) -> bool:
        return super().starts_from_scratch() and not self.own_model


MODEL_SECTION = [field.name for field in dataclasses.fields(VisionModelFlags)]  # the flags that belong under `model`


@dataclass
class VisionFlags(DatasetFlags, TrainingFlags, VisionModelFlags):
    """The flags of the recipe for images and text."""

    datasets: dict[str, dict[str, Any]] = flag(None, "In a file or --options a.b=value ...: the datasets by name.")
    no_model: bool = flag(False, "Run only the data path, and report rows a second.")
    num_samples: int = flag(4, "Held-out questions to answer at each evaluation; 0 for none.", low=0)
    max_new_tokens: int = flag(32, "The most tokens in each answer.", low=1)

    def __post_init__(self) -> None:
        import_extra("PIL", "This recipe", install="pillow")
        self.datasets = self.datasets or {}
        super().__post_init__()
        if self.model_name_or_path is None:
            refuse_unused(self, "without --model_name_or_path", "tokenizer_name", "config_name")
        if self.train_only:
            refuse_unused(self, "beside --train_only", "freeze")
        if not self.is_given():
            for_one = {*DATASET_SECTION} - {"eval_fraction"}
            refuse_unused(self, "without --data_path (a named dataset has its own)", *for_one)
        for pattern, scale in (self.lr_scales or {}).items():
            if type(scale) not in (int, float) or scale < 0:
                raise UsageError(f"--lr_scales: {pattern} needs a number, but has {scale!r}.")
        sources = dataset_flags(self)
        for name, source in sources.items():
            if not source.is_given():
                raise UsageError(f"datasets.{name} needs a data_path, or a train_dataset and a collator.")
            if source.collator:
                refuse_unused(self, "with your own datasets, which are read in step", "dataloader_num_workers")
        check_weights({name: one.weight for name, one in sources.items() if one.data_path or one.train_dataset})
        all_own = bool(sources) and all(source.collator for source in sources.values())
        if not self.model_name_or_path and (self.processor or bool(self.own_model) != all_own):
            raise UsageError(
                "Give --model_name_or_path for its processor, unless the model and all datasets are your own."
            )

    def has_data(self) -> bool:
        return bool(self.datasets) or self.is_given()

    def describe(self) -> str:
        """Return the merged settings that are not defaults, as YAML in three sections."""
        datasets = {name: _changed(source) for name, source in dataset_flags(self).items()}
        elsewhere = ["datasets", *DATASET_SECTION] if self.is_given() else ["datasets"]
        run = {name: value for name, value in _changed(self).items() if name not in elsewhere}
        model = {name: run.pop(name) for name in MODEL_SECTION if name in run}
        sections = {"model": model, "datasets": datasets, "run": run}
        plain = json.loads(json.dumps({name: values for name, values in sections.items() if values}, default=str))
        return yaml.safe_dump(plain, sort_keys=False, allow_unicode=True).rstrip()


def dataset_flags(args: VisionFlags) -> dict[str, DatasetFlags]:
    """Return each dataset's flags by its name. The ordinary flags make one that is named "data"."""
    named = each(partial(entry_settings, DatasetFlags), args.datasets)
    if args.is_given():
        if "data" in named:
            raise UsageError("--data_path makes a dataset named data, and datasets has one already.")
        values = dataclasses.asdict(args)
        named["data"] = DatasetFlags(**{name: values[name] for name in DATASET_SECTION})
    return named


def _changed(flags: DatasetFlags) -> dict[str, Any]:
    values, fields = dataclasses.asdict(flags), dataclasses.fields(flags)
    return {field.name: values[field.name] for field in fields if values[field.name] != field.default}
