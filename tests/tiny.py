"""Tiny random models, tokenizers and data."""

import json
import random

import torch
import transformers

from rawloop.data.columns import Column
from rawloop.data.prepare import text_rows
from rawloop.data.records import Source
from rawloop.models.scratch import train_tokenizer
from rawloop.text.chat.template import PLAIN_IMAGE_TEMPLATE

WORDS = [first + second for first in "bdfgk" for second in "aeiou"]
PIECES = [("▁" + word, -2.0) for word in WORDS] + [("▁", -5.0)]


def random_pairs(count, longest=40, seed=0):
    draw = random.Random(seed)
    lengths = [1, longest, *(draw.randint(1, longest) for _ in range(count - 2))]
    return [
        {"zh": " ".join(draw.choices(WORDS, k=draw.randint(2, longest))), "en": " ".join(draw.choices(WORDS, k=length))}
        for length in lengths
    ]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def literal_rows(records, names):
    return text_rows(Source("rows", records=records), {name: Column(name, str(at)) for at, name in enumerate(names)})


def mbart50_tokenizer():
    return transformers.MBart50Tokenizer(vocab=[("<unk>", 0.0), ("<s>", 0.0), ("</s>", 0.0), *PIECES])


def mbart25_tokenizer():
    from transformers.models.mbart.tokenization_mbart import FAIRSEQ_LANGUAGE_CODES

    specials = [(token, 0.0) for token in ("<s>", "<pad>", "</s>", "<unk>")]
    codes = [(token, 0.0) for token in [*FAIRSEQ_LANGUAGE_CODES, "<mask>"]]
    return transformers.MBartTokenizer(vocab=[*specials, *PIECES, *codes])


def t5_tokenizer():
    return transformers.T5Tokenizer(vocab=[("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), *PIECES], extra_ids=0)


def tiny_seq2seq(family, vocab_size=50, dropout=0.0, **options):
    torch.manual_seed(0)
    if family in ("t5", "mt5", "umt5", "switch_transformers"):
        shape = {"d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 2, "num_heads": 2, "dropout_rate": dropout}
        shape |= {"decoder_start_token_id": 0}
    elif family == "t5gemma":
        side = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": vocab_size}
        side |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16, "sliding_window": 8}
        shape = {"encoder": side, "decoder": side | {"cross_attention_hidden_size": 32}}
    else:
        shape = {"layers": 2, "attention_heads": 2, "ffn_dim": 48, "layerdrop": 0.0}
        shape = {f"{side}_{name}": value for side in ("encoder", "decoder") for name, value in shape.items()}
        shape |= {"d_model": 32, "max_position_embeddings": 96, "dropout": dropout, "attention_dropout": 0.0}
        shape |= {"init_std": 0.1, "scale_embedding": True, "pad_token_id": 1, "decoder_start_token_id": 2}
    config = transformers.AutoConfig.for_model(family, vocab_size=vocab_size, **shape | options)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config)
    if hasattr(model, "final_logits_bias"):
        model.final_logits_bias.normal_()
    return model


def save_tiny_mbart(folder, **options):
    tokenizer = mbart50_tokenizer()
    tokenizer.save_pretrained(folder)
    tiny_seq2seq("mbart", len(tokenizer), **options).save_pretrained(folder)
    return folder


def byte_tokenizer(decoder=True):
    """Each of WORDS is one token, with or without a space before it; anything else falls back to bytes."""
    return train_tokenizer([*WORDS, " " + " ".join(WORDS)], 400, decoder=decoder)


def tiny_config(family, vocab_size=50, dropout=0.0, **options):
    shape = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.1}
    shape |= {"vocab_size": vocab_size, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    if family == "distilbert":
        shape |= {"hidden_dim": 48}
    elif family not in ("gpt2", "bloom", "mamba"):
        shape |= {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 16}
    if family not in ("bloom", "mamba"):
        shape["max_position_embeddings"] = 160
    config = transformers.AutoConfig.for_model(family, **shape | options)
    for name, value in config.to_dict().items():
        if "drop" in name and isinstance(value, float):
            setattr(config, name, dropout)
    torch.manual_seed(0)
    return config


def save_tiny(folder, family, auto_class=transformers.AutoModelForCausalLM, dropout=0.1, **options):
    tokenizer = byte_tokenizer(decoder=family in ("gpt2", "llama"))
    tokenizer.save_pretrained(folder)
    auto_class.from_config(tiny_config(family, len(tokenizer), dropout, **options)).save_pretrained(folder)
    return folder


def save_tiny_vision(folder, family):
    """A LLaVA, whose images are always 16 tokens, or an Idefics3, which cuts larger ones into more tiles."""
    tokenizer = byte_tokenizer()
    specials = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
    tokenizer.add_special_tokens({"additional_special_tokens": specials})
    image_token = tokenizer.convert_tokens_to_ids("<image>")
    text = tiny_config("llama", len(tokenizer), dropout=0.1, max_position_embeddings=512)
    vision = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision |= {"image_size": 16, "patch_size": 4}
    if family == "llava":
        images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16})
        options = {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
        processor = transformers.LlavaProcessor(images, tokenizer, 4, **options)  # with no chat template
        config = transformers.LlavaConfig(
            vision_config=transformers.CLIPVisionConfig(**vision), text_config=text, image_token_index=image_token
        )
    else:
        images = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
        processor = transformers.Idefics3Processor(
            images, tokenizer, image_seq_len=4, chat_template="<s>" + PLAIN_IMAGE_TEMPLATE
        )
        config = transformers.Idefics3Config(
            vision_config=vision, text_config=text, image_token_id=image_token, pad_token_id=0
        )
    processor.save_pretrained(folder)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)


def save_model(folder, tokenizer, family="llama", kind=transformers.AutoModelForCausalLM, **options):
    tokenizer.save_pretrained(folder)
    kind.from_config(tiny_config(family, options.pop("vocab_size", len(tokenizer)), **options)).save_pretrained(folder)
    return str(folder)


def sentencepiece_tokenizer():
    pieces = [*(("▁" + word, -2.0) for word in ("un", "tidy", "unt", "is")), ("tidy", -3.0), ("idy", -1.0), ("▁", -5.0)]
    letters = [(letter, -9.0) for letter in "abcdefghijklmnopqrstuvwxyzTSWDßP&.</>"]
    return transformers.T5Tokenizer(
        vocab=[("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), *pieces, *letters], extra_ids=0
    )


def tiny_llama(**options):
    return transformers.AutoModelForCausalLM.from_config(tiny_config("llama", **options))
