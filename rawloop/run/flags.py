"""The flags that training recipes share, in groups, and the combinations that make no sense."""

import dataclasses
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypeVar

from rawloop.data.records import Source
from rawloop.errors import UsageError, import_extra, say
from rawloop.run.settings import Settings, flag, values_of

Strategy = Literal["steps", "epoch", "no"]
Schedule = Literal["linear", "cosine", "constant", "constant_with_warmup", "warmup_stable_decay"]
Group = TypeVar("Group")

USUAL_EXPORT: dict[str, Any] = {"dtype": None, "shard_bytes": 5 * 10**9}


class UsualRate(float):
    """A learning rate that the user did not give. LoRA takes ten times as much."""


def refuse_unused(args: Settings, reason: str, *names: str) -> None:
    """Raise an error if any of the named settings was changed from its default although `reason` holds."""
    values = values_of(args)
    for field in dataclasses.fields(args):
        if field.name in names and values[field.name] != field.default:
            raise UsageError(f"--{field.name} has no effect {reason}. Leave it out.")


def name_from_changes(args: Settings, start: list[str], short_names: Mapping[str, str], **defaults: Any) -> str:
    """Return a run's name: the words in `start`, and then each of these settings that differs from its default."""
    defaults = {field.name: field.default for field in dataclasses.fields(args)} | defaults
    values = values_of(args)
    changed = [f"{short}{values[name]}" for name, short in short_names.items() if values[name] != defaults[name]]
    return "-".join(filter(None, [*start, *changed]))


def as_group(args: Settings, group: type[Group]) -> Group:
    """Return the settings, typed as another group of flags that they must also have.

    A group cannot inherit from one that it reads: a dataclass would then undo the defaults that other groups changed.
    """
    if not isinstance(args, group):
        raise TypeError(f"{type(args).__name__} lacks {group.__name__}. Add run.TrainingFlags to its bases.")
    return args


@dataclass
class Flags:
    """Each group checks its own flags in `__post_init__`, and passes the call on."""

    def __post_init__(self) -> None:
        pass

    def refuse_given(self, given: Collection[str]) -> None:
        """The same for checks that must know which flags were `given`, whether or not they differ from the defaults."""


@dataclass
class ModelFlags(Flags):
    model_name_or_path: str | None = flag(None, "A hub name or a folder.", fixed=True)
    revision: str | None = flag(None, "The model's branch, tag or commit on the hub.", fixed=True)
    gradient_checkpointing: bool = flag(False, "Recompute activations in the backward pass, to save memory.")
    recompute_share: float | None = flag(None, "The same for only this share of the layers.", low=0, high=1)
    activation_offloading: bool = flag(False, "Keep the inputs of the layers that are recomputed in host memory.")
    fsdp: bool = flag(False, "Shard weights, gradients and optimizer state over the ranks.")
    disable_dropout: bool = flag(False, "Train without dropout.", fixed=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.recompute_share is not None:
            self.gradient_checkpointing = self.recompute_share > 0
        if not self.gradient_checkpointing:
            refuse_unused(self, "without --gradient_checkpointing", "activation_offloading")
        if self.model_name_or_path is None:
            refuse_unused(self, "without --model_name_or_path", "revision")

    def starting_weights(self) -> str | None:
        """Return the hub name or the folder of the weights that are trained."""
        return self.model_name_or_path

    def starts_from_scratch(self) -> bool:
        return not self.model_name_or_path


@dataclass
class SourceFlags(Flags):
    data_path: str | None = flag(None, "A file, folder, glob or hub dataset to train on.")
    eval_data_path: str | None = flag(None, "The same, to evaluate on.")
    eval_fraction: float | None = flag(
        None, "Share held out when there is no evaluation file; 0 for none. By default 5%, at most 1,000 rows.",
        fixed=True, low=0, high=1,
    )  # fmt: skip
    encoding: str | None = flag(None, "For files that are not UTF-8 and have no byte-order mark: gb18030, ...")
    header: bool | None = flag(None, "Whether a table starts with column names. By default this is worked out.")
    dataset_config_name: str | None = flag(None, "The configuration of a hub dataset.")
    dataset_revision: str | None = flag(None, "Its branch, tag or commit.")
    train_split: str | None = flag(None, "The split of a hub dataset to train on. By default train.")
    eval_split: str | None = flag(None, "The split of a hub dataset to evaluate on.")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, path in (("data_path", self.data_path), ("eval_data_path", self.eval_data_path)):
            if path == "":
                raise UsageError(f"--{name} is empty.")
        if self.eval_fraction and (self.eval_data_path or self.eval_split):
            refuse_unused(self, "beside --eval_data_path or --eval_split", "eval_fraction")
        if self.data_path is None:
            refuse_unused(self, "without --data_path", "train_split")
        if self.data_path is None and self.eval_data_path is None:
            for_hub = ("dataset_config_name", "dataset_revision", "eval_split")
            refuse_unused(self, "without --data_path", "encoding", "header", *for_hub)


@dataclass
class DataFlags(SourceFlags):
    max_length: int | None = flag(None, "Longer rows are cut to this many tokens, and counted.", fixed=True, low=4)
    dataloader_num_workers: int = flag(0, "Threads that prepare the coming steps.", low=0)
    preview: bool = flag(False, "Print a few rows as the model will see them, then exit.")


def data_sources(
    args: SourceFlags, *, sample: Callable[[], list[Any]] | None = None
) -> tuple[Source | None, Source | None]:
    """Return where the training rows and the evaluation rows come from. Only a new model may train on `sample`."""
    train = valid = None
    names_a_model = isinstance(args, ModelFlags) and args.model_name_or_path is not None
    dataset: dict[str, Any] = {"dataset_config": args.dataset_config_name, "revision": args.dataset_revision}
    if args.data_path:
        train = Source(args.data_path, "data_path", args.encoding, args.header, split=args.train_split, **dataset)
    elif sample and not names_a_model:
        say("No --data_path: using the embedded sample, which a small grammar generates.")
        train = Source("the sample", records=sample())
    if args.eval_data_path:
        valid = Source(args.eval_data_path, "eval_data_path", args.encoding, args.header, split=args.eval_split)
        if valid.is_dataset:
            valid = dataclasses.replace(valid, split=args.eval_split or "validation", **dataset)
    elif train and args.eval_split:
        valid = dataclasses.replace(train, split=args.eval_split)
    return train, valid


@dataclass
class OptimizerFlags(Flags):
    optim: Literal["adamw", "adamw_8bit", "muon", "sgd"] = flag(
        "adamw", "muon is for the layers' matrices, with AdamW for the rest. adamw_8bit needs bitsandbytes.", fixed=True
    )
    weight_decay: float = flag(0.0, "Applied to matrices, not to biases or norms.", fixed=True, low=0)
    adam_beta1: float = flag(0.9, "Decay of Adam's mean.", fixed=True, low=0, high=0.999999)
    adam_beta2: float = flag(0.999, "Decay of Adam's variance.", fixed=True, low=0, high=0.999999)
    adam_epsilon: float = flag(1e-8, "Added to Adam's denominator.", fixed=True, low=0)
    max_grad_norm: float = flag(1.0, "Clip the gradient to this norm; 0 for none.", fixed=True, low=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.optim == "sgd":
            refuse_unused(self, "with --optim sgd", "adam_beta1", "adam_beta2", "adam_epsilon")
        if self.optim == "adamw_8bit":
            import_extra("bitsandbytes", "--optim adamw_8bit")


@dataclass
class RunFlags(Flags):
    per_device_train_batch_size: int = flag(8, "The most rows in one forward.", low=1)
    gradient_accumulation_steps: int = flag(1, "A step has this x the per-device size x the ranks rows.", low=1)
    global_batch_size: int | None = flag(None, "Rows in a step, whatever the number of ranks.", low=1)
    per_device_eval_batch_size: int = flag(32, "Rows in one evaluation batch.", low=1)

    max_steps: int | None = flag(None, "Length of the run in steps.", low=1)
    num_train_epochs: float | None = flag(None, "Length of the run in passes over the data. By default 3.", low=1e-9)
    stop_after_step: int | None = flag(None, "Save and stop here, leaving the schedule as it is.", low=1)
    seed: int = flag(42, "Fixes the initial weights, the order of rows and dropout.", fixed=True, low=0, high=2**32 - 1)

    learning_rate: float = flag(5e-5, "The peak rate.", fixed=True, low=0)
    lr_scheduler_type: Schedule = flag("linear", "What the rate does after the warmup.", fixed=True)
    warmup_steps: int | None = flag(None, "Steps over which the rate rises from 0.", fixed=True, low=0)
    warmup_ratio: float | None = flag(None, "The same, as a share of the run.", fixed=True, low=0, high=1)

    output_dir: str | None = flag(None, "By default runs/<recipe>-<hash of the settings>.")
    run_name: str | None = flag(None, "The run's name in wandb, and part of the default output_dir.")
    logging_steps: int = flag(50, "Steps between lines of metrics.", low=1)
    eval_strategy: Strategy = flag("steps", "When to evaluate, besides at the end.")
    eval_steps: int = flag(500, "Steps between evaluations.", low=1)
    save_strategy: Strategy = flag("steps", "When to save a checkpoint. A stopped run always saves.")
    save_steps: int = flag(500, "Steps between checkpoints.", low=1)
    save_total_limit: int | None = flag(None, "Keep only this many checkpoints, and the best.", low=1)
    metric_for_best_model: str | None = flag(None, "model/ gets the weights that are best by this metric.", fixed=True)
    greater_is_better: bool | None = flag(None, "By default false for a loss, KL, MSE or MAE; else true.", fixed=True)
    resume_from_checkpoint: str = flag("latest", "latest, a checkpoint's path, or false to demand an empty folder.")
    do_train: bool = flag(True, "false: only evaluate.")
    do_eval: bool = flag(True, "false: never evaluate.")
    report_to: tuple[Literal["tensorboard", "wandb"], ...] = flag((), "Where to log, besides metrics.jsonl.")
    project: str = flag("rawloop", "The wandb project.")
    peak_tflops: float | None = flag(None, "One device's peak rate, for the logged utilisation (MFU).", low=1e-9)
    ddp_timeout: float = flag(1800.0, "Seconds that a rank waits for the others.", low=1)
    resume_edited: bool = flag(False, "Continue a run although its code was edited, or its rows read differently.")
    export_dtype: Literal["fp32", "bf16", "fp16"] | None = flag(
        None, "The type of the weights in model/. By default fp32, or the type that LOMO trained in."
    )
    max_shard_size: str = flag("5GB", "Larger weights in model/ are cut into files of at most this size.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_steps is not None and self.num_train_epochs is not None:
            raise UsageError("--max_steps and --num_train_epochs contradict each other. Give one of them.")
        if self.warmup_steps is not None and self.warmup_ratio is not None:
            raise UsageError("--warmup_steps and --warmup_ratio contradict each other. Give one of them.")
        if self.lr_scheduler_type == "constant" and (self.warmup_steps or self.warmup_ratio):
            raise UsageError("--lr_scheduler_type constant has no warmup. Use constant_with_warmup.")
        if not self.do_train and not self.do_eval:
            raise UsageError("--do_train false and --do_eval false leave nothing to do.")
        if self.output_dir == "":
            raise UsageError("--output_dir is empty.")
        if self.eval_strategy != "steps":
            refuse_unused(self, f"with --eval_strategy {self.eval_strategy}", "eval_steps")
        if self.save_strategy != "steps":
            refuse_unused(self, f"with --save_strategy {self.save_strategy}", "save_steps")
        if self.metric_for_best_model in (None, "none"):
            self.metric_for_best_model = None
            refuse_unused(self, "without --metric_for_best_model", "greater_is_better")
        else:
            self.metric_for_best_model = "eval_" + str(self.metric_for_best_model).removeprefix("eval_")
        if not self.do_eval or "no" in (self.eval_strategy, self.save_strategy):
            refuse_unused(self, "unless the run both evaluates and saves", "metric_for_best_model")
        if "wandb" not in self.report_to:
            refuse_unused(self, "without --report_to wandb", "project")
        for tracker in self.report_to:
            import_extra(tracker, f"--report_to {tracker}")
        export_form(self)  # refuses a --max_shard_size that it cannot read


def export_form(args: RunFlags) -> dict[str, Any]:
    """Return the form of `model/`, as its manifest records it."""
    size = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?([KMGT])(I?)B", args.max_shard_size.upper())
    shard_bytes = 0
    if size:
        number, prefix, is_binary = size.groups()
        unit = (1024 if is_binary else 1000) ** ("KMGT".index(prefix) + 1)
        shard_bytes = int(float(number) * unit)
    if not shard_bytes:
        raise UsageError(f"--max_shard_size must be a size such as 5GB or 500MiB, but is {args.max_shard_size!r}.")
    return {"dtype": args.export_dtype, "shard_bytes": shard_bytes}


@dataclass
class SampleFlags(Flags):
    """The flags for the generations that an evaluation logs."""

    sample_prompts: tuple[str, ...] = flag((), "Prompts to continue at each evaluation.", commas=False)
    num_samples: int = flag(3, "Continuations to log for each prompt; 0 for none.", low=0)
    max_new_tokens: int = flag(64, "The most tokens in each.", low=1)

    def sampling(self) -> dict[str, Any]:
        """Return the arguments of `sample_replies` and `sample_steered` that the flags settle."""
        sizes = {"count": self.num_samples, "max_new_tokens": self.max_new_tokens}
        return {"prompts": self.sample_prompts, "seed": as_group(self, RunFlags).seed, **sizes}


@dataclass
class RecipeFlags(RunFlags, DataFlags, ModelFlags):
    """What a recipe honours that reads files of rows and can start from scratch, whatever its optimizer."""

    USUAL_RATES: ClassVar[tuple[float, float]] = (5e-5, 1e-3)  # for a trained model, and from scratch

    learning_rate: float = flag(
        None, "The peak rate. By default 5e-5; with LoRA 5e-4; from scratch 1e-3.", fixed=True, low=0
    )
    tokenizer_name: str | None = flag(None, "A tokenizer to use instead of the model's own.", fixed=True)
    config_name: str | None = flag(None, "A config to use instead. Without a model, its weights are new.", fixed=True)
    control_strings: Literal["auto", "text", "tokens"] = flag(
        "auto",
        "What </s> and the like are in your data. auto: tokens in text, prompt and completion, else text.",
        fixed=True,
    )
    scratch_width: int = flag(128, "Without a model: the new one's width.", fixed=True, low=8)
    scratch_layers: int = flag(2, "Its layers (on each side, if it has two).", fixed=True, low=1)
    scratch_dropout: float = flag(0.1, "Its dropout.", fixed=True, low=0, high=0.9)
    scratch_vocab_size: int = flag(8000, "The size that its tokenizer aims for.", fixed=True, low=16)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.learning_rate is None:
            for_trained, from_scratch = self.USUAL_RATES
            self.learning_rate = UsualRate(from_scratch if self.model_name_or_path is None else for_trained)
        if self.scratch_width % 2:
            raise UsageError("--scratch_width must be even.")
        scratch = [field.name for field in dataclasses.fields(self) if field.name.startswith("scratch_")]
        if self.config_name is not None:
            refuse_unused(self, "with --config_name", *scratch)
            if not (self.model_name_or_path or self.tokenizer_name):
                raise UsageError("--config_name needs --tokenizer_name or --model_name_or_path, for its vocabulary.")
        if self.tokenizer_name is not None:
            refuse_unused(self, "with --tokenizer_name", "scratch_vocab_size")
        if self.model_name_or_path is not None:
            refuse_unused(self, "with --model_name_or_path", *scratch)
            if not self.has_data():
                raise UsageError("--model_name_or_path needs --data_path: the sample is only for a model from scratch.")

    def has_data(self) -> bool:
        return bool(self.data_path or (self.eval_data_path and not self.do_train))


@dataclass
class PrecisionFlags(Flags):
    mixed_precision: Literal["auto", "no", "bf16", "fp16"] = flag(
        "auto", "auto is bf16 where the hardware has it, else fp32. Weights stay fp32.", fixed=True
    )
    torch_compile: bool | Literal["auto"] = flag(
        "auto", "Compile the layers and the loss. auto does so on CUDA, unless the run is too short to gain."
    )
    allow_tf32: bool = flag(False, "Let a GPU multiply fp32 in TF32, which is quicker and less exact.")


@dataclass
class TrainingFlags(PrecisionFlags, OptimizerFlags, RecipeFlags):
    """The flags that every recipe with an ordinary optimizer shares: the model, the data, the batch and the run."""


# A flag that needs a line in the loop is in a group below, so that a recipe without that line does not offer it.


@dataclass
class ScheduleFlags(Flags):
    """The flags for the shape of the learning rate, and for evaluating at the start."""

    min_lr_ratio: float = flag(0.0, "The decay ends at this share of the peak rate.", fixed=True, low=0, high=1)
    decay_ratio: float = flag(0.2, "warmup_stable_decay: the share of the run that decays.", fixed=True, low=0, high=1)
    eval_on_start: bool = flag(False, "Evaluate before the first step too.")

    def __post_init__(self) -> None:
        super().__post_init__()
        kind = as_group(self, RunFlags).lr_scheduler_type
        if kind != "warmup_stable_decay":
            refuse_unused(self, "without --lr_scheduler_type warmup_stable_decay", "decay_ratio")
        if kind.startswith("constant"):
            refuse_unused(self, "with a constant rate", "min_lr_ratio")

    def schedule(self) -> dict[str, Any]:
        """Return the arguments of `warmup_schedule` that give the rate's shape."""
        kind = as_group(self, RunFlags).lr_scheduler_type
        return {"kind": kind, "min_lr_ratio": self.min_lr_ratio, "decay_ratio": self.decay_ratio}


@dataclass
class LoopFlags(ScheduleFlags):
    """The flags that the loop itself reads: the schedule, offloading and background saving."""

    cpu_offload: bool = flag(False, "With fsdp: keep the shards in host memory, and update them there.")
    save_in_background: bool = flag(True, "Train on while a checkpoint is written. It needs host memory of its size.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (isinstance(self, ModelFlags) and self.fsdp):
            refuse_unused(self, "without --fsdp", "cpu_offload")
        # torch's loss scaler and its Muon both reduce over the ranks where the tensors are, and NCCL reads only GPUs.
        if self.cpu_offload and isinstance(self, PrecisionFlags) and self.mixed_precision == "fp16":
            raise UsageError(
                "--cpu_offload cannot unscale fp16's gradients on the host. Use --mixed_precision bf16 or no."
            )
        if self.cpu_offload and isinstance(self, OptimizerFlags) and self.optim == "muon":
            raise UsageError("--cpu_offload cannot run Muon on the host. Use --optim adamw or adamw_8bit.")
