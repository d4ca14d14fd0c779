"""What is particular to translation: language codes, where decoding starts, and BLEU and chrF."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

from rawloop.data.columns import Column
from rawloop.errors import UsageError, suggest
from rawloop.tasks.seq2seq import decoder_start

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


def short_code(language: str) -> str:
    return language.replace("-", "_").partition("_")[0].lower()


def pair_column(side: str, given: str | None, language: str) -> Column:
    """Return the "source" or "target" column. Unless given, it is found by its language or by a usual name."""
    codes = (language, short_code(language))
    names = (*codes, *(f"translation.{code}" for code in codes), *LANGUAGE_NAMES.get(codes[1], ()), *SIDE_NAMES[side])
    return Column(f"{side}_column", given, names)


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


def set_decoding(model: Any, tokenizer: Any, *, num_beams: int, max_length: int) -> None:
    """Make `generate`, here and in the export, start as training does and run as long as a target may be."""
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
