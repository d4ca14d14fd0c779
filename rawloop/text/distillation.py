"""A frozen teacher: its flags, whether it fits the student, and its logits a slice at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from rawloop.data.cache import Rows
from rawloop.errors import UsageError, say
from rawloop.models.forward import hidden_states
from rawloop.models.loading import load_named, positions_of
from rawloop.models.probes import output_head, try_row_attention
from rawloop.models.resizing import vocabulary_of
from rawloop.packing import Packed
from rawloop.run.flags import Flags, RecipeFlags, as_group, refuse_unused
from rawloop.run.models import load_frozen
from rawloop.run.settings import flag
from rawloop.samples import reviews
from rawloop.text.lm_data import LanguageDataFlags, means_per_target
from rawloop.text.prompts import PromptFlags

FLAG = "teacher_model_name_or_path"
METRICS = ["eval_loss", "eval_kl", "eval_student_loss", "eval_agreement"]  # the metrics that `score` gives
PROBE = "Aren't 1,024 tokens\n\n    enough? Ça dépend. 你好"  # one vocabulary can be split in several ways


@dataclass
class NamedTeacher(Flags):
    """The flags that name a teacher."""

    teacher_model_name_or_path: str | None = flag(None, "The teacher: a hub name or a folder.", fixed=True)
    teacher_revision: str | None = flag(None, "The teacher's branch, tag or commit on the hub.")

    def __post_init__(self) -> None:
        args = as_group(self, RecipeFlags)
        if self.teacher_model_name_or_path is None:
            refuse_unused(self, f"without --{FLAG}", "teacher_revision")
            if args.has_data() or args.eval_data_path or args.model_name_or_path or args.tokenizer_name:
                raise UsageError(f"--{FLAG} is missing. Only the embedded sample comes with a teacher.")
        elif not (args.model_name_or_path or args.tokenizer_name):
            # Loaded here so that a wrong name is blamed on this flag, and not on --tokenizer_name.
            load_named(AutoTokenizer, self.teacher_model_name_or_path, FLAG, revision=self.teacher_revision)
            args.tokenizer_name = self.teacher_model_name_or_path  # a new student reads the teacher's tokens
        super().__post_init__()
        if args.metric_for_best_model == "eval_kl" and args.greater_is_better is None:
            args.greater_is_better = False


@dataclass
class TeacherFlags(NamedTeacher, LanguageDataFlags):
    """The flags that name a teacher, and those that say how a language model reads its rows."""


@dataclass
class OnPolicyFlags(NamedTeacher, PromptFlags):
    """The flags that name a teacher, and those for the prompts that the student replies to."""


class Teacher(nn.Module):
    """A frozen language model that stays in evaluation mode. Keep it inside the module that DDP or FSDP wraps."""

    def __init__(self, model: Any, tokens: int) -> None:
        super().__init__()
        self.model, self.head, self.tokens = model.requires_grad_(False).eval(), output_head(model), tokens
        if obstacle := try_row_attention(model):
            say(f"The teacher's rows are padded, because {type(model).__name__} {obstacle}.")
        self.packed = obstacle is None

    def train(self, mode: bool = True) -> "Teacher":
        return super().train(False)

    def forward(self, batch: Packed) -> Callable[[slice], Tensor]:
        """Return a function that gives the logits for a slice of the batch's targets, over the first `tokens` rows."""
        with torch.no_grad():
            hidden = hidden_states(self.model, batch)
            if not self.head.is_linear():  # it may run the whole model, which under FSDP must happen just once
                logits = self.head(hidden)[:, : self.tokens]
                return lambda part: logits[part]
        return lambda part: self.head(hidden[part])[:, : self.tokens]


def check_teacher(
    args: NamedTeacher, tokenizer: Any, config: Any, *splits: Rows | None, max_new_tokens: int = 0
) -> None:
    """Refuse a teacher that cannot read the student's rows, with a reply of `max_new_tokens`. No weights are loaded."""
    if (name := args.teacher_model_name_or_path) is None:
        return
    other, its = (load_named(kind, name, FLAG, revision=args.teacher_revision) for kind in (AutoConfig, AutoTokenizer))
    if other.is_encoder_decoder:
        raise UsageError(f"--{FLAG}: {other.model_type} is an encoder-decoder, not a causal language model.")
    # A later model of a family may have more tokens, which the student never reads and is not taught to write.
    size = len(tokenizer)
    shared = {(token, number) for token, number in its.get_vocab().items() if number < size}
    if differing := shared ^ tokenizer.get_vocab().items():
        token, number = min(differing, key=lambda item: item[::-1])
        raise UsageError(
            f"--{FLAG}: its tokenizer gives other tokens than the student's: only one of them has {token!r} as number "
            f"{number}. Choose a teacher of the student's family."
        )
    if its.tokenize(words := " ".join(PROBE.split())) != tokenizer.tokenize(words):
        raise UsageError(f"--{FLAG}: its tokenizer has the student's vocabulary, but splits text into other tokens.")
    if its.tokenize(PROBE) != tokenizer.tokenize(PROBE):
        say("warning: the teacher's tokenizer splits runs of white space differently. It reads the student's tokens.")
    if vocabulary_of(other) < (needed := _shared_tokens(tokenizer, config)):
        raise UsageError(f"--{FLAG}: it has rows for {vocabulary_of(other):,} tokens, and the student for {needed:,}.")
    longest = max(rows["input_ids"].lengths().max() for rows in splits if rows) + max_new_tokens
    if (positions := positions_of(other)) < longest:
        raise UsageError(f"--{FLAG}: it has only {positions} positions. Give --max_length {positions} or less.")


def load_teacher(args: NamedTeacher, tokenizer: Any, config: Any, dtype: torch.dtype) -> Teacher:
    """Return the teacher that the flags name, or the sample's. `dtype` is the type that the loop computes in."""
    if (name := args.teacher_model_name_or_path) is None:
        say(f"No --{FLAG}: the teacher knows how often each token follows each other one in the sample.")
        return Teacher(_sample_teacher(tokenizer), len(tokenizer))
    model = load_frozen(name, as_group(args, RecipeFlags), None, None, dtype, revision=args.teacher_revision, flag=FLAG)
    return Teacher(model, _shared_tokens(tokenizer, config))


def score(sums: list[list[float]], counts: list[int]) -> tuple[dict[str, float], list[dict[str, Any]]]:
    """Return the metrics and each row's own, given each row's sums in the order of `METRICS`, and its targets."""
    return means_per_target(METRICS, sums, counts)


def as_texts(prompts: list[Any], replies: list[list[int]], tokenizer: Any) -> list[dict[str, Any]]:
    """Return prompts and their replies in the form that `Log.samples` takes."""
    pairs = zip(prompts, replies, strict=True)
    return [{"prompt": tokenizer.decode(prompt.tolist()), "text": tokenizer.decode(reply)} for prompt, reply in pairs]


def score_replies(sums: list[float], prompts: list[Any], replies: list[list[int]], tokenizer: Any) -> tuple[Any, Any]:
    """Return the metrics and the predictions, given the summed KL over each prompt's reply."""
    metrics, rows = means_per_target(["eval_kl"], [[total] for total in sums], lengths := [*map(len, replies)])
    predictions = [row | texts for row, texts in zip(rows, as_texts(prompts, replies, tokenizer), strict=True)]
    return metrics | {"eval_length": sum(lengths) / len(lengths)}, predictions


def sample_prompts() -> list[dict[str, Any]]:
    """Return the embedded sample for a student to go on with: reviews without their last word."""
    rows = reviews.prompts_and_completions()
    return [{"prompt": row["prompt"] + row["completion"].rpartition(" ")[0]} for row in rows]


def _shared_tokens(tokenizer: Any, config: Any) -> int:
    """A head may be padded beyond its tokenizer, and a tokenizer may have tokens that its model never got."""
    return min(len(tokenizer), vocabulary_of(config))


@torch.no_grad()
def _sample_teacher(tokenizer: Any) -> Any:
    """Return a Llama that needs no training: it passes the last token on to a head of counted log-frequencies."""
    size = len(tokenizer)
    counts = np.full((size, size), 1e-3)
    for row in reviews.prompts_and_completions():
        for token, following in pairwise(
            [*tokenizer.encode(row["prompt"] + row["completion"]), tokenizer.eos_token_id]
        ):
            counts[following, token] += 1
    shape: dict[str, Any] = {"intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "head_dim": 8}
    model = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=size, hidden_size=size, **shape))
    for weight in model.model.layers.parameters():
        weight.zero_()
    model.model.embed_tokens.weight.copy_(torch.eye(size))
    model.lm_head.weight.copy_(torch.from_numpy(np.log(counts) / size**0.5))  # the last norm multiplies by that root
    return model
