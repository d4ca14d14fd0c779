"""Run an export: continue, chat, translate, classify, score or tag; steer by a control code, DExperts or DIRECTOR.

python recipes/generate.py --model_name_or_path runs/NAME/model --prompt "Once upon a time"
python recipes/generate.py --model_name_or_path runs/NAME/model --data_path texts.txt --output_path out.jsonl
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from transformers import AutoConfig, AutoTokenizer
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

from rawloop import UsageError, ddp_setup, say
from rawloop.data.prepare import read_texts
from rawloop.data.templates import fill
from rawloop.folders import write_atomically
from rawloop.models.decoder import generating
from rawloop.run import clean_exit, flag, json_line, load_named, parse_settings, refuse_unused
from rawloop.text import continue_prompts, prompt_tokens, sample_continuations
from rawloop.text.continuations import suits_sampler
from rawloop.text.inputs import framed, logits_of, padded, trained_control
from rawloop.text.steering import HEAD_NAME, continue_steered, continue_with_experts, director_head, load_expert
from rawloop.text.tagging import named_spans

Results = list[dict[str, Any]]  # one for each input
CAUSAL_FLAGS = ("chat", "control_code", "expert_path", "director_class")
DECODING_FLAGS = ("max_new_tokens", "num_samples", "do_sample", "num_beams", "repetition_penalty")


@dataclass
class Args:
    model_name_or_path: str | None = flag(None, "A run's model/ or adapter/, a checkpoint or a hub name.")
    revision: str | None = flag(None, "The model's branch, tag or commit on the hub.")
    prompt: tuple[str, ...] = flag((), r"The inputs. In a prompt to continue, \n is a line break.", commas=False)
    data_path: str | None = flag(None, "Inputs from a file: a column of a table or of JSON, or else one a line.")
    text_column: str | None = flag(None, "That column. By default prompt, text or source.")
    encoding: str | None = flag(None, "For files that are neither UTF-8 nor UTF-16: gb18030, cp949, ...")
    output_path: str | None = flag(None, "A new file for the results, as JSON Lines. By default they are printed.")
    source_prefix: str = flag("", "Put before each input, as T5 needs. By default the one that it was trained with.")
    chat: bool = flag(False, "Send each input as a user's message, through the chat template.")
    control_strings: Literal["auto", "text", "tokens"] | None = flag(None, "What </s> is. By default as in training.")
    batch_size: int = flag(16, "Inputs at a time.", low=1)
    seed: int = flag(42, "For sampling.", low=0)

    max_new_tokens: int | None = flag(None, "By default 64, or a translation model's own limit.", low=1)
    num_samples: int = flag(1, "Results for each input; more than one needs --do_sample.", low=1)
    do_sample: bool = flag(False, "Sample instead of taking the likeliest token.")
    temperature: float = flag(1.0, "For sampling.", low=1e-6)
    top_k: int = flag(50, "Candidates for sampling and for DExperts; 0 for all.", low=0)
    top_p: float = flag(1.0, "The same, by total probability.", low=1e-6, high=1)
    num_beams: int | None = flag(None, "By default the model's own.", low=1)
    repetition_penalty: float = flag(1.0, "Above 1, tokens already used become less likely.", low=1e-6)

    control_code: str | None = flag(None, "CTRL: the label name to write under.")
    control_format: str = flag(r"topic: {label}\n{text}", "The text_format that the model was trained with.")
    expert_path: str | None = flag(None, "DExperts: a model of the wanted kind of text.")
    anti_expert_path: str | None = flag(None, "A model of the unwanted kind.")
    dexperts_alpha: float = flag(2.0, "How hard they steer.")
    director_class: Literal[0, 1] | None = flag(None, "DIRECTOR: the class to steer toward.")
    director_gamma_generate: float = flag(5.0, "How hard the head steers.", low=0)

    def __post_init__(self) -> None:
        if self.model_name_or_path is None or bool(self.prompt) == bool(self.data_path):
            raise UsageError("Give --model_name_or_path, and either --prompt or --data_path.")
        if (self.expert_path is None) != (self.anti_expert_path is None):
            raise UsageError("--expert_path and --anti_expert_path go together. Give both.")
        if not ("{label}" in self.control_format and "{text}" in self.control_format):
            raise UsageError("--control_format must hold {label} and {text}.")
        if self.output_path and Path(self.output_path).expanduser().exists():
            raise UsageError(f"--output_path: {self.output_path} exists, and will not be overwritten.")
        if self.expert_path:
            refuse_unused(self, "with --expert_path", "num_beams", "director_class")
        if self.data_path is None:
            refuse_unused(self, "without --data_path", "text_column", "encoding")
        if self.control_code is None:
            refuse_unused(self, "without --control_code", "control_format")
        if self.expert_path is None:
            refuse_unused(self, "without --expert_path", "dexperts_alpha")
        if self.director_class is None:
            refuse_unused(self, "without --director_class", "director_gamma_generate")
        if not self.do_sample:
            candidates = [] if self.expert_path else ["top_k", "top_p"]
            refuse_unused(self, "without --do_sample", "num_samples", "temperature", *candidates)


def decoding_options(args: Args) -> dict[str, Any]:
    draw = {"temperature": args.temperature, "top_k": args.top_k, "top_p": args.top_p} if args.do_sample else {}
    return {"do_sample": args.do_sample, "repetition_penalty": args.repetition_penalty, **draw}


def generator(args: Args, model: Any, tokenizer: Any) -> Callable[..., list[list[int]]]:
    """Return what continues prompts. That is rawloop's own sampler, unless the job needs transformers' `generate`."""
    options, beams = decoding_options(args), args.num_beams or model.generation_config.num_beams or 1
    if args.director_class is not None:
        head, trained = director_head(model, args.model_name_or_path)
        if not trained:
            raise UsageError(f"--director_class: {args.model_name_or_path} has no {HEAD_NAME}.safetensors.")
        options |= {"toward": args.director_class, "gamma": args.director_gamma_generate, "num_beams": beams}
        return partial(continue_steered, model, head.to(model.device), **options)
    if args.expert_path and args.anti_expert_path:
        expert = load_expert(args.expert_path, "expert_path", model, tokenizer)
        anti_expert = load_expert(args.anti_expert_path, "anti_expert_path", model, tokenizer)
        options |= {"alpha": args.dexperts_alpha, "top_k": args.top_k, "top_p": args.top_p}
        return partial(continue_with_experts, model, expert, anti_expert, **options)
    if beams > 1 or not suits_sampler(model):
        return partial(continue_prompts, model, num_beams=beams, **options)
    return partial(sample_continuations, model, **options)


def continuation(args: Args, model: Any, tokenizer: Any, texts: list[str], *, generate: Any) -> Results:
    def frame(text: str) -> str:
        text = args.source_prefix + text
        if args.control_code is not None:
            text = fill(args.control_format, {"label": args.control_code, "text": text})
        if not args.chat:
            return text
        chat = [{"role": "user", "content": text}]
        return tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)

    def tokens_of(text: str) -> list[int]:
        (text,), reader = framed([text], tokenizer, frame, control=args.control_strings, is_prompt=not args.chat)
        return reader(text, add_special_tokens=False)["input_ids"] if args.chat else prompt_tokens(text, reader)

    if args.chat and not tokenizer.chat_template:
        raise UsageError("--chat: this model's tokenizer has no chat template.")
    replies = generate([*map(tokens_of, texts)], max_new_tokens=args.max_new_tokens or 64)
    return [{"text": text} for text in tokenizer.batch_decode(replies, skip_special_tokens=True)]


def translation(args: Args, model: Any, tokenizer: Any, texts: list[str]) -> Results:
    limits = {"max_new_tokens": args.max_new_tokens, "max_length": None} if args.max_new_tokens else {}
    beams = args.num_beams or model.generation_config.num_beams or 1
    inputs = padded(texts, model, tokenizer, args.source_prefix, args.control_strings)
    with generating(model):
        generated = model.generate(**inputs, num_beams=beams, **decoding_options(args), **limits)
    return [{"text": text.strip()} for text in tokenizer.batch_decode(generated, skip_special_tokens=True)]


def classification(args: Args, model: Any, tokenizer: Any, texts: list[str]) -> Results:
    logits = logits_of(model, padded(texts, model, tokenizer, args.source_prefix, args.control_strings)).float()
    has_several = model.config.problem_type == "multi_label_classification"  # then the classes do not compete
    best = (logits.sigmoid() if has_several else logits.softmax(-1)).max(-1)
    pairs = zip(best.indices.tolist(), best.values.tolist(), strict=True)
    return [{"label": model.config.id2label[label], "probability": probability} for label, probability in pairs]


def scoring(args: Args, model: Any, tokenizer: Any, texts: list[str]) -> Results:
    """A reward model was trained on texts that end with EOS, and a decoder's tokenizer does not add one."""
    end = (tokenizer.eos_token or "") if hasattr(model, "score") else ""
    control = "text" if args.control_strings == "text" else "tokens"  # a chat comes with its template already applied
    inputs = padded(texts, model, tokenizer, args.source_prefix, control, end=end)
    return [{"score": score} for score in logits_of(model, inputs)[:, 0].tolist()]


def tagging(args: Args, model: Any, tokenizer: Any, texts: list[str]) -> Results:
    wanted: dict[str, Any] = {"return_offsets_mapping": True, "return_special_tokens_mask": True}
    inputs = padded(texts, model, tokenizer, args.source_prefix, args.control_strings, **wanted)
    offsets, special = inputs.pop("offset_mapping").tolist(), inputs.pop("special_tokens_mask").tolist()
    classes = logits_of(model, inputs).argmax(-1).tolist()
    rows = zip([args.source_prefix + text for text in texts], offsets, special, classes, strict=True)
    return [{"spans": named_spans(*row, model.config.id2label)} for row in rows]


@torch.no_grad()
def main(args: Args) -> None:
    _, world, device = ddp_setup()
    if world > 1:
        raise UsageError("generate.py runs in one process. Start it with python, or with --nproc-per-node 1.")
    given = read_texts(args.data_path, args.text_column, args.encoding) if args.data_path else args.prompt
    inputs = [text for text in given for _ in range(args.num_samples)]
    load = partial(load_named, name=str(args.model_name_or_path), flag="model_name_or_path", revision=args.revision)
    config = load(AutoConfig)
    architecture = "".join(config.architectures or [])
    task: Any
    if architecture.endswith("ForSequenceClassification"):
        auto_class, task = "AutoModelForSequenceClassification", scoring if config.num_labels == 1 else classification
    elif architecture.endswith("ForTokenClassification"):
        auto_class, task = "AutoModelForTokenClassification", tagging
    elif config.is_encoder_decoder:
        auto_class, task = "AutoModelForSeq2SeqLM", translation
    elif architecture in MODEL_MAPPING_NAMES.values():
        raise UsageError(f"--model_name_or_path: a {architecture} has no head, so it gives only vectors.")
    else:
        auto_class, task = "AutoModelForCausalLM", continuation
    if task is not continuation:
        refuse_unused(args, f"on a {architecture}", *CAUSAL_FLAGS, *(() if task is translation else DECODING_FLAGS))
    model = load(getattr(transformers, auto_class), dtype=torch.float32 if device.type == "cpu" else "auto").to(device)
    tokenizer = load(AutoTokenizer)
    # What the flags leave open is as the model was trained. An input may already begin with the model's own prefix.
    own_prefix = "" if args.source_prefix else getattr(config, "source_prefix", "")
    control: Any = args.control_strings or trained_control(str(args.model_name_or_path))
    args = replace(args, source_prefix=args.source_prefix or own_prefix, control_strings=control)
    if task is continuation:
        task = partial(continuation, generate=generator(args, model, tokenizer))
    torch.manual_seed(args.seed)

    def lines() -> Iterator[str]:
        for start in range(0, len(inputs), args.batch_size):
            texts = inputs[start : start + args.batch_size]
            with redirect_stdout(sys.stderr):  # a note must not land among the results
                results = task(args, model, tokenizer, [text.removeprefix(own_prefix) for text in texts])
            yield from (json_line({"input": text, **result}) for text, result in zip(texts, results, strict=True))

    if args.output_path:
        write_atomically(Path(args.output_path).expanduser(), lines())
        return say(f"Wrote {len(inputs):,} results to {args.output_path}")
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]  # JSON is UTF-8 whatever the locale
    for line in lines():
        print(line, end="", flush=True)


if __name__ == "__main__":
    with clean_exit():
        main(parse_settings(Args))
