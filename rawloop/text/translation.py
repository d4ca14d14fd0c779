"""What is particular to translation: its flags and rows, language codes, batches of pairs, decoding and metrics."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer

from rawloop.data.cache import Columns, Rows
from rawloop.data.columns import Column
from rawloop.data.long_texts import within_reach
from rawloop.data.mixing import for_each_source, map_sources
from rawloop.data.prepare import aligned_rows, spread, text_rows, token_rows
from rawloop.data.records import Source
from rawloop.errors import UsageError, import_extra, say, suggest
from rawloop.models.decoder import padded_prompts
from rawloop.models.resizing import grow_embeddings, vocabulary_of
from rawloop.packing import Packed, pack_aligned, to_device
from rawloop.run.datasets import datasets_of, each, mix_splits
from rawloop.run.flags import TrainingFlags, refuse_unused
from rawloop.run.models import from_pretrained, length_limit
from rawloop.run.settings import flag
from rawloop.samples import zh_en
from rawloop.text.chat.control import guard_beside
from rawloop.text.inputs import encode_texts
from rawloop.text.scratch_mbart import compact_config, train_tokenizer

LANGUAGE_NAMES = {
    "zh": ("chinese", "中文", "汉语", "cn", "cmn", "zho"),
    "en": ("english", "英文", "英语", "영어", "eng"),
    "ko": ("korean", "한국어", "kor"),
    "ja": ("japanese", "日本語", "jpn"),
    "de": ("german", "deutsch", "deu"),
    "fr": ("french", "fra"),
    "es": ("spanish", "spa"),
}
SIDE_NAMES = {"source": ("source", "src", "source_text", "原文"), "target": ("target", "tgt", "target_text", "译文")}
# Scripts without spaces between words. sacrebleu's Japanese tokenizer needs MeCab, so that goes by character.
BLEU_TOKENIZERS = {"zh": "zh", "zho": "zh", "yue": "zh", "ja": "char", "jpn": "char", "th": "char", "tha": "char"}
ROUGE_METRICS = ("eval_rouge1", "eval_rouge2", "eval_rougeL")  # the metrics that `rouge` gives
UNSPACED = "\u3040-\u30ff\u4e00-\u9fff"


@dataclass
class TranslationFlags(TrainingFlags):
    """The flags for pairs of a source and a target text, and for scoring what is generated."""

    src_lang: str = flag("zh_CN", "The source language, as the tokenizer spells it.", fixed=True)
    tgt_lang: str = flag("en_XX", "The target language.", fixed=True)
    source_prefix: str = flag("", "Put before each source, as T5 needs: 'translate English to German: '.", fixed=True)
    source_column: str | None = flag(None, "A name, a dotted name or a number counted from 0.")
    target_column: str | None = flag(None, "The same. By default both are found by language or a usual name.")
    target_path: str | None = flag(None, "Translations of data_path, line for line.")
    eval_target_path: str | None = flag(None, "Translations of eval_data_path, line for line.")
    predict_with_generate: bool = flag(True, "false: evaluation reports only the loss, which is much quicker.")
    rouge: bool = flag(False, "Also score the predictions with ROUGE, as summaries and replies are.")
    num_beams: int = flag(1, "Beams in evaluation, and in the saved model's generation settings.", low=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.predict_with_generate:
            refuse_unused(self, "with --predict_with_generate false", "rouge")
        if self.rouge:
            import_extra("rouge_score", "--rouge", install="rouge-score")
        if self.model_name_or_path is None:
            refuse_unused(self, "without --model_name_or_path", "tokenizer_name", "config_name")
        if self.data_path is None:
            refuse_unused(self, "without --data_path", "target_path")
            if not self.has_data():
                refuse_unused(self, "on the zh-en sample, without --data_path", "src_lang", "tgt_lang")
        if self.eval_data_path is None:
            refuse_unused(self, "without --eval_data_path", "eval_target_path")
        if (self.target_path or not self.data_path) and (self.eval_target_path or not self.eval_data_path):
            refuse_unused(self, "when no file has columns", "source_column", "target_column", "header")


def load_data(args: TranslationFlags) -> tuple[Any, Any, Any, int]:
    """Return the training and evaluation rows (either may be None), the tokenizer, and the length limit."""

    def read_pairs(flags: TranslationFlags, source: Source | None, target_flag: str) -> Rows | None:
        if source is None:
            return None
        if target_path := flags.target_path if target_flag == "target_path" else flags.eval_target_path:
            return aligned_rows(source, Source(target_path, target_flag, flags.encoding), ("source", "target"))
        source_column = pair_column("source", flags.source_column, args.src_lang)
        target_column = pair_column("target", flags.target_column, args.tgt_lang)
        return text_rows(source, {"source": source_column, "target": target_column})

    target_flags = ("target_path", "eval_target_path")
    datasets = datasets_of(args, ("source_column", "target_column", *target_flags), sample=zh_en.pairs)
    splits = each(lambda one: [*map(partial(read_pairs, one.flags), one.sources, target_flags)], datasets)
    train, valid = mix_splits(args, datasets, splits)

    max_length = args.max_length or 256
    if args.model_name_or_path is None:
        assert train is not None
        say("No --model_name_or_path: training a tokenizer and a compact mBART from scratch.")
        tokenizer = train_tokenizer(train, args.scratch_vocab_size)
    else:
        config = from_pretrained(AutoConfig, args)
        if not config.is_encoder_decoder:
            raise UsageError(f"--model_name_or_path: a {config.model_type} model is not an encoder-decoder.")
        max_length = length_limit(args, config, max_length)
        if hasattr(config, "source_prefix") and not args.source_prefix:
            args.source_prefix = config.source_prefix  # only the model has this default, and the run must record it
            say(f"Using the --source_prefix that the model was trained with: {args.source_prefix!r}")
        tokenizer = from_pretrained(AutoTokenizer, args)
    set_languages(tokenizer, args.src_lang, args.tgt_lang)
    options: Any = {"prefix": args.source_prefix, "max_length": max_length, "as_text": args.control_strings != "tokens"}

    def tokenize(pairs: Rows) -> Rows:
        return token_rows(pairs, _encode, tokenizer, **options)

    return train and map_sources(tokenize, train), valid and map_sources(tokenize, valid), tokenizer, max_length


def model_config(args: TranslationFlags, tokenizer: Any, max_length: int) -> Any:
    """Return the config of the model that the flags name, with room for added tokens, or that of a compact mBART."""
    if args.model_name_or_path is None:
        shape = {"width": args.scratch_width, "layers": args.scratch_layers, "max_length": max_length}
        config = compact_config(len(tokenizer), dropout=args.scratch_dropout, **shape)
    else:
        config = from_pretrained(AutoConfig, args)
    if len(tokenizer) > vocabulary_of(config):
        config.get_text_config().vocab_size = len(tokenizer)
    if args.source_prefix:
        config.source_prefix = args.source_prefix  # so that generate.py applies it
    return config


def short_code(language: str) -> str:
    return language.replace("-", "_").partition("_")[0].lower()


def pair_column(side: str, given: str | None, language: str) -> Column:
    """Return the "source" or "target" column. Unless given, it is found by its language or by a usual name."""
    codes = (language, short_code(language))
    names = (*codes, *(f"translation.{code}" for code in codes), *LANGUAGE_NAMES.get(codes[1], ()), *SIDE_NAMES[side])
    setting = "src_lang" if side == "source" else "tgt_lang"
    return Column(
        f"{side}_column", given, names, hint=f" The {side} language is taken to be {language}: see --{setting}."
    )


def set_languages(tokenizer: Any, src_lang: str, tgt_lang: str) -> None:
    """Tell a multilingual tokenizer the direction. A code that it does not know would silently become <unk>."""
    if not hasattr(tokenizer, "src_lang"):
        return
    codes = list(getattr(tokenizer, "lang_code_to_id", None) or tokenizer.get_added_vocab())
    for name, language in (("src_lang", src_lang), ("tgt_lang", tgt_lang)):
        if language not in codes:
            related = [code for code in codes if short_code(code) == short_code(language)]
            hint = f" Did you mean {related[0]}?" if related else suggest(language, codes)
            raise UsageError(f"--{name}: the tokenizer has no language {language!r}.{hint or f' It has: {codes}'}")
    tokenizer.src_lang, tokenizer.tgt_lang = src_lang, tgt_lang
    tokenizer.init_kwargs.update(src_lang=src_lang, tgt_lang=tgt_lang)  # so that the export remembers them


def _encode(
    pairs: Columns, counts: Counter[str], tokenizer: Any, *, prefix: str, max_length: int, as_text: bool
) -> Columns:
    sources, targets = (within_reach(pairs[side], max_length, tokenizer.truncation_side) for side in SIDE_NAMES)
    if as_text and (guard := guard_beside(prefix, tokenizer)):
        sources, targets = guard.protect([sources, targets])
    texts = {"text": [prefix + source for source in sources], "text_target": targets}
    encoded = encode_texts(texts, counts, tokenizer, max_length=max_length, as_text=as_text, format=prefix)
    unknown, both = tokenizer.unk_token_id, zip(encoded["input_ids"], encoded["labels"], strict=True)
    counts["with characters unknown to the tokenizer"] += sum(unknown in source + target for source, target in both)
    return {"input_ids": encoded["input_ids"], "labels": encoded["labels"]}


@for_each_source
def preview(data: Rows, tokenizer: Any) -> None:
    """Print a few pairs as the model will see them."""
    shown = spread(data, 5)
    for input_ids, labels in zip(shown["input_ids"], shown["labels"], strict=True):
        say(f"\nreads  {len(input_ids):4} tokens: {' '.join(tokenizer.convert_ids_to_tokens(input_ids.tolist()))}")
        say(f"trains {len(labels):4} tokens: [{'] ['.join(tokenizer.convert_ids_to_tokens(labels.tolist()))}]")
    say(f"\n{data.summary()}; {data['labels'].lengths().sum():,} trained tokens")


def show(predictions: Sequence[Mapping[str, Any]]) -> None:
    """Print a few predictions beside their references."""
    for row in predictions[:: len(predictions) // 8 + 1]:
        say(f"{row['source'][:100]}\n  model:     {row['prediction'][:100]}\n  reference: {row['reference'][:100]}")


def decoder_start(model: Any, labels: Sequence[int]) -> int:
    """Return the token that the model itself would put before `labels`; for mBART that is their last one."""
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):
        return int(model.prepare_decoder_input_ids_from_labels(labels=torch.tensor([list(labels)]))[0, 0])
    return model.config.decoder_start_token_id


def pack_pairs(data: Any, rows: Sequence[int], *, start_id: int) -> Packed:
    """Return the decoder's rows, which read `start_id` and then their `labels`, with `input_ids` as their source."""
    targets = [data["labels"][row] for row in rows]
    batch = pack_aligned([[start_id, *target[:-1]] for target in targets], targets, rows)
    return replace(batch, source=pack_aligned([data["input_ids"][row] for row in rows], [[]] * len(rows), rows))


def translate(model: Any, sources: Sequence[Sequence[int]], **options: Any) -> Tensor:
    """Pad the sources and generate. Given none it runs a filler, because under FSDP every rank must take part."""
    inputs = padded_prompts(sources or [[0]], model.config.pad_token_id or 0, "right")
    return model.generate(**to_device(inputs, model.device), **options)


def set_decoding(model: Any, tokenizer: Any, *, num_beams: int, max_length: int) -> None:
    """Make `generate`, here and in the export, start as training does and run as long as a target may be.

    If the tokenizer has added tokens, the embeddings grow to hold them.
    """
    grow_embeddings(model, len(tokenizer))
    frame = tokenizer(text_target="")["input_ids"]  # only what the tokenizer puts around a target
    config = model.generation_config
    # mBART-50 starts from </s> and must be forced to its language code; mBART-25 starts from the code itself.
    config.decoder_start_token_id = decoder_start(model, frame)
    config.forced_bos_token_id = frame[0] if frame and frame[0] != tokenizer.eos_token_id else None
    config.num_beams, config.max_length, config.max_new_tokens = num_beams, max_length + 1, None
    config.do_sample, config.min_length, config.no_repeat_ngram_size = False, None, None
    config.temperature = config.top_k = config.top_p = None
    if num_beams == 1:
        config.early_stopping = config.length_penalty = None
    config._from_model_config = False


def text_metric_names() -> list[str]:
    """Return the names of the metrics that `text_metrics` gives."""
    return ["eval_exact_match", *(["eval_bleu", "eval_chrf"] if find_spec("sacrebleu") else [])]


def text_metrics(predictions: Sequence[str], references: Sequence[str], tgt_lang: str) -> dict[str, float]:
    """Score decoded predictions against the references as they stand in the user's file."""
    right = sum(prediction == reference for prediction, reference in zip(predictions, references, strict=True))
    metrics = {"eval_exact_match": right / len(references)}
    if find_spec("sacrebleu"):
        from sacrebleu.metrics import BLEU, CHRF

        bleu = BLEU(tokenize=BLEU_TOKENIZERS.get(short_code(tgt_lang), "13a"), force=True)
        metrics["eval_bleu"] = bleu.corpus_score(predictions, [references]).score
        metrics["eval_chrf"] = CHRF().corpus_score(predictions, [references]).score
    return metrics


def rouge(predictions: Sequence[str], references: Sequence[str]) -> dict[str, float]:
    """Return the mean F-measure of ROUGE-1, ROUGE-2 and ROUGE-L, from 0 to 100, without stemming."""
    from rouge_score.rouge_scorer import RougeScorer

    # The library's own tokenizer drops every letter but a to z. Here a Chinese or Japanese character is a word.
    words = SimpleNamespace(tokenize=lambda text: re.findall(rf"[{UNSPACED}]|[^\W_{UNSPACED}]+", text.lower()))
    scorer = RougeScorer([name.removeprefix("eval_") for name in ROUGE_METRICS], tokenizer=words)
    scores = [scorer.score(reference, text) for text, reference in zip(predictions, references, strict=True)]
    return {f"eval_{kind}": 100 * sum(row[kind].fmeasure for row in scores) / len(scores) for kind in scores[0]}
