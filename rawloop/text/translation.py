"""What is particular to translation: language codes, batches of pairs, decoding, and BLEU, chrF and ROUGE."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from operator import itemgetter
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from rawloop.data.cache import Columns, Rows
from rawloop.data.columns import Column
from rawloop.data.prepare import spread
from rawloop.errors import UsageError, say, suggest
from rawloop.packing import Packed, pack_aligned, to_device
from rawloop.run.weights import grow_embeddings
from rawloop.text.control import control_strings
from rawloop.text.decoder import padded_prompts
from rawloop.text.long_texts import within_reach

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


def short_code(language: str) -> str:
    return language.replace("-", "_").partition("_")[0].lower()


def pair_column(side: str, given: str | None, language: str) -> Column:
    """Return the "source" or "target" column. Unless given, it is found by its language or by a usual name."""
    codes = (language, short_code(language))
    names = (*codes, *(f"translation.{code}" for code in codes), *LANGUAGE_NAMES.get(codes[1], ()), *SIDE_NAMES[side])
    flag = "src_lang" if side == "source" else "tgt_lang"
    return Column(f"{side}_column", given, names, hint=f" The {side} language is taken to be {language}: see --{flag}.")


def set_languages(tokenizer: Any, src_lang: str, tgt_lang: str) -> None:
    """Tell a multilingual tokenizer the direction. A code that it does not know would silently become <unk>."""
    if not hasattr(tokenizer, "src_lang"):
        return
    codes = list(getattr(tokenizer, "lang_code_to_id", None) or tokenizer.get_added_vocab())
    for flag, language in (("src_lang", src_lang), ("tgt_lang", tgt_lang)):
        if language not in codes:
            related = [code for code in codes if short_code(code) == short_code(language)]
            hint = f" Did you mean {related[0]}?" if related else suggest(language, codes)
            raise UsageError(f"--{flag}: the tokenizer has no language {language!r}.{hint or f' It has: {codes}'}")
    tokenizer.src_lang, tokenizer.tgt_lang = src_lang, tgt_lang
    tokenizer.init_kwargs.update(src_lang=src_lang, tgt_lang=tgt_lang)  # so that the export remembers them


def encode_pairs(
    pairs: Columns, counts: Counter[str], tokenizer: Any, *, prefix: str, max_length: int, as_text: bool = True
) -> Columns:
    """For `token_rows`: return `input_ids` and `labels`, given `source` and `target`."""
    sources, targets = (
        within_reach(pairs[side], max_length, tokenizer.truncation_side) for side in ("source", "target")
    )
    sources = [prefix + source for source in sources]
    options = {"return_attention_mask": False, "verbose": False}
    whole, control = tokenizer(sources, text_target=targets, **options), control_strings(tokenizer)
    input_ids, labels = whole["input_ids"], whole["labels"]
    # Searching every text for mBART's many special strings is slow, so only rows with extra added tokens are searched.
    is_added, empty = set(tokenizer.added_tokens_decoder).__contains__, tokenizer("", text_target="", **options)
    in_frame = sum(map(is_added, empty["input_ids"] + empty["labels"]))
    for row, (source, target) in enumerate(zip(sources, targets, strict=True)):
        reader = tokenizer
        if sum(map(is_added, input_ids[row] + labels[row])) > in_frame:
            reader = control.choose([source, target], counts, as_text=as_text, format=prefix)
        if reader is not tokenizer:
            input_ids[row], labels[row] = itemgetter("input_ids", "labels")(
                reader(source, text_target=target, **options)
            )
        if max(len(input_ids[row]), len(labels[row])) > max_length:
            # The tokenizer cuts the text, and keeps the language code and </s>.
            cut = reader(source, text_target=target, truncation=True, max_length=max_length, **options)
            input_ids[row], labels[row] = cut["input_ids"], cut["labels"]
            counts[f"cut to {max_length} tokens"] += 1
    unknown = tokenizer.unk_token_id
    counts["with characters unknown to the tokenizer"] += sum(
        unknown in a + b for a, b in zip(input_ids, labels, strict=True)
    )
    return {"input_ids": input_ids, "labels": labels}


def preview(data: Rows, tokenizer: Any) -> None:
    """Print a few pairs as the model will see them."""
    shown = spread(data, 5)
    for input_ids, labels in zip(shown["input_ids"], shown["labels"], strict=True):
        say(f"\nreads  {len(input_ids):4} tokens: {' '.join(tokenizer.convert_ids_to_tokens(input_ids.tolist()))}")
        say(f"trains {len(labels):4} tokens: [{'] ['.join(tokenizer.convert_ids_to_tokens(labels.tolist()))}]")
    say(f"\n{data.summary()}; {data['labels'].lengths().sum():,} trained tokens")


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
