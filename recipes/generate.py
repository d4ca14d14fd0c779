"""Run an export: continue, chat, translate, classify, score or tag; steer by a control code, DExperts or DIRECTOR.

python recipes/generate.py --model_name_or_path runs/NAME/model --prompt "Once upon a time"
python recipes/generate.py --model_name_or_path runs/NAME/model --data_path texts.txt --output_path out.jsonl
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from transformers import AutoConfig, AutoTokenizer

from rawloop import UsageError, ddp_setup, say
from rawloop.data.prepare import read_texts
from rawloop.data.templates import fill
from rawloop.folders import write_atomically
from rawloop.models.decoder import generating
from rawloop.models.rope import rope_by_mask
from rawloop.run import clean_exit, flag, json_line, load_named, parse_settings, positions_of, refuse_unused
from rawloop.text import continue_prompts, prompt_tokens
from rawloop.text.inputs import framed, trained_control
from rawloop.text.steering import HEAD_NAME, dexperts_decoding, director_decoding, director_head
from rawloop.text.tagging import named_spans

Answer = Callable[[list[str]], list[dict[str, Any]]]
CAUSAL_FLAGS = ("chat", "control_code", "expert_path", "director_class")
DECODING_FLAGS = ("max_new_tokens", "num_samples", "do_sample", "num_beams", "repetition_penalty")


@dataclass
class Args:
    model_name_or_path: str | None = flag(None, "A run's model/ or adapter/, a checkpoint or a hub name.")
    revision: str | None = flag(None, "The model's branch, tag or commit on the hub.")
    prompt: tuple[str, ...] = flag(
        (), r"One or more inputs. In a prompt to continue, \n is a line break.", commas=False
    )
    data_path: str | None = flag(None, "Inputs from a file: a column of a table or of JSON, or else one a line.")
    text_column: str | None = flag(None, "That column. By default prompt, text or source.")
    encoding: str | None = flag(None, "For files that are neither UTF-8 nor UTF-16: gb18030, cp949, ...")
    output_path: str | None = flag(None, "A new file for the results, as JSON Lines. By default they are printed.")
    source_prefix: str = flag("", "Put before each input, as T5 needs. By default the one that it was trained with.")
    chat: bool = flag(False, "Send each input as a user's message, through the chat template.")
    control_strings: Literal["auto", "text", "tokens"] | None = flag(
        None, "What a special token's string in an input is. By default as in the model's training."
    )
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
    options = {"do_sample": args.do_sample, "repetition_penalty": args.repetition_penalty, "num_beams": args.num_beams}
    if args.do_sample:
        options |= {"temperature": args.temperature, "top_k": args.top_k, "top_p": args.top_p}
    if args.expert_path:  # its processor applies the limits itself, to the base model's scores
        options |= {"num_beams": 1} | ({"top_k": 0, "top_p": 1.0} if args.do_sample else {})
    return {name: value for name, value in options.items() if value is not None}


def steering(args: Args, model: Any, tokenizer: Any) -> Callable[[], AbstractContextManager[Any]]:
    """Return what to open around each call of `generate`; it yields the logits processors, if any."""
    if args.director_class is not None:
        head, trained = director_head(model, args.model_name_or_path)
        if not trained:
            raise UsageError(
                f"--director_class: {args.model_name_or_path} is not a folder with {HEAD_NAME}.safetensors."
            )
        options: dict[str, Any] = {"toward": args.director_class, "gamma": args.director_gamma_generate}
        return partial(director_decoding, model, head.to(model.device), **options)
    if args.expert_path is None:
        return nullcontext
    experts = []
    for name, path in (("expert_path", args.expert_path), ("anti_expert_path", str(args.anti_expert_path))):
        expert = load_named(transformers.AutoModelForCausalLM, path, name).to(model.device)
        same_tokens = load_named(AutoTokenizer, path, name).get_vocab() == tokenizer.get_vocab()
        if not same_tokens or expert.config.vocab_size != model.config.vocab_size:
            raise UsageError(f"--{name}: its vocabulary is not the base model's. All three must share one.")
        experts.append(expert)
    return partial(dexperts_decoding, model, *experts, alpha=args.dexperts_alpha, top_k=args.top_k, top_p=args.top_p)


def continuation(args: Args, model: Any, tokenizer: Any) -> Answer:
    if args.chat and not tokenizer.chat_template:
        raise UsageError("--chat: this model's tokenizer has no chat template.")
    if args.control_code is not None and not ("{label}" in args.control_format and "{text}" in args.control_format):
        raise UsageError("--control_format must hold {label} and {text}.")
    steer = steering(args, model, tokenizer)
    options = decoding_options(args) | {"max_new_tokens": args.max_new_tokens or 64}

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

    def answer(texts: list[str]) -> list[dict[str, Any]]:
        with steer() as processors:
            replies = continue_prompts(model, [*map(tokens_of, texts)], logits_processor=processors, **options)
        return [{"text": text} for text in tokenizer.batch_decode(replies, skip_special_tokens=True)]

    return answer


def translation(args: Args, model: Any, tokenizer: Any) -> Answer:
    options = decoding_options(args)
    if args.max_new_tokens:
        options |= {"max_new_tokens": args.max_new_tokens, "max_length": None}

    def answer(texts: list[str]) -> list[dict[str, Any]]:
        with generating(model):
            generated = model.generate(**padded(args, texts, model, tokenizer), **options)
        return [{"text": text.strip()} for text in tokenizer.batch_decode(generated, skip_special_tokens=True)]

    return answer


def classification(args: Args, model: Any, tokenizer: Any) -> Answer:
    def answer(texts: list[str]) -> list[dict[str, Any]]:
        logits = logits_of(model, padded(args, texts, model, tokenizer)).float()
        has_several = model.config.problem_type == "multi_label_classification"  # then the classes do not compete
        best = (logits.sigmoid() if has_several else logits.softmax(-1)).max(-1)
        pairs = zip(best.indices.tolist(), best.values.tolist(), strict=True)
        return [{"label": model.config.id2label[label], "probability": probability} for label, probability in pairs]

    return answer


def scoring(args: Args, model: Any, tokenizer: Any) -> Answer:
    """A reward model was trained on texts that end with EOS, and a decoder's tokenizer does not add one."""
    end = (tokenizer.eos_token or "") if hasattr(model, "score") else ""
    if args.control_strings == "auto":  # a conversation comes with its template already applied
        args = replace(args, control_strings="tokens")

    def ended(text: str) -> str:
        return text if text.rstrip().endswith(end) else text + end

    def answer(texts: list[str]) -> list[dict[str, Any]]:
        logits = logits_of(model, padded(args, texts, model, tokenizer, frame=ended))
        return [{"score": score} for score in logits[:, 0].tolist()]

    return answer


def tagging(args: Args, model: Any, tokenizer: Any) -> Answer:
    def answer(texts: list[str]) -> list[dict[str, Any]]:
        inputs = padded(args, texts, model, tokenizer, return_offsets_mapping=True, return_special_tokens_mask=True)
        offsets, special = inputs.pop("offset_mapping").tolist(), inputs.pop("special_tokens_mask").tolist()
        classes = logits_of(model, inputs).argmax(-1).tolist()
        rows = zip([args.source_prefix + text for text in texts], offsets, special, classes, strict=True)
        return [{"spans": named_spans(*row, model.config.id2label)} for row in rows]

    return answer


def padded(args: Args, texts: list[str], model: Any, tokenizer: Any, frame: Any = str, **options: Any) -> Any:
    prefix, control = args.source_prefix, args.control_strings
    texts, reader = framed(texts, tokenizer, lambda text: frame(prefix + text), control=control)
    inputs = reader(texts, padding=True, padding_side="right", return_tensors="pt", verbose=False, **options)
    if (length := inputs["input_ids"].shape[1]) > positions_of(model.config):
        raise UsageError(f"An input has {length} tokens, but this model reads only {positions_of(model.config)}.")
    return inputs.to(model.device)


def logits_of(model: Any, inputs: Any) -> torch.Tensor:
    with rope_by_mask(model, inputs["attention_mask"]):
        return model(**inputs).logits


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
    if architecture.endswith("ForSequenceClassification"):
        auto_class, task = "AutoModelForSequenceClassification", scoring if config.num_labels == 1 else classification
    elif architecture.endswith("ForTokenClassification"):
        auto_class, task = "AutoModelForTokenClassification", tagging
    elif config.is_encoder_decoder:
        auto_class, task = "AutoModelForSeq2SeqLM", translation
    else:
        auto_class, task = "AutoModelForCausalLM", continuation
    if task is not continuation:
        refuse_unused(args, f"on a {architecture}", *CAUSAL_FLAGS, *(() if task is translation else DECODING_FLAGS))
    model = load(getattr(transformers, auto_class), dtype=torch.float32 if device.type == "cpu" else "auto")
    # What the flags leave open is as the model was trained. An input may already begin with the model's own prefix.
    own_prefix = "" if args.source_prefix else getattr(config, "source_prefix", "")
    control: Any = args.control_strings or trained_control(str(args.model_name_or_path))
    args = replace(args, source_prefix=args.source_prefix or own_prefix, control_strings=control)
    answer = task(args, model.to(device), load(AutoTokenizer))
    torch.manual_seed(args.seed)

    def lines() -> Iterator[str]:
        for start in range(0, len(inputs), args.batch_size):
            texts = inputs[start : start + args.batch_size]
            with redirect_stdout(sys.stderr):  # a note must not land among the results
                results = answer([text.removeprefix(own_prefix) for text in texts])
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
