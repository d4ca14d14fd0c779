"""A tokenizer, and the config of a small decoder or encoder, for training with no pretrained model."""

from collections.abc import Iterable
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import BertConfig, LlamaConfig, PreTrainedTokenizerFast

from rawloop.data.long_texts import split_long
from rawloop.models.loading import scratch_heads

PAD, BOS, EOS = "<pad>", "<s>", "</s>"


def scratch_config(
    tokenizer: Any, *, decoder: bool, width: int, layers: int, dropout: float, max_length: int | None
) -> Any:
    shape: dict[str, Any] = {
        "vocab_size": len(tokenizer),
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_hidden_layers": layers,
        "num_attention_heads": scratch_heads(width),
        "max_position_embeddings": max(max_length or 0, 512),
        "initializer_range": (3 * width) ** -0.5,
        "pad_token_id": tokenizer.pad_token_id,
    }
    if decoder:
        ends = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
        return LlamaConfig(**shape, **ends, attention_dropout=dropout, tie_word_embeddings=True)
    return BertConfig(**shape, hidden_dropout_prob=dropout, attention_probs_dropout_prob=0.0)


def train_tokenizer(texts: Iterable[str], vocab_size: int, *, decoder: bool) -> Any:
    """Return a byte-level BPE tokenizer, which has no unknown characters. The same texts always give the same one."""
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    options: dict[str, Any] = {
        "special_tokens": [PAD, BOS, EOS],
        "initial_alphabet": pre_tokenizers.ByteLevel.alphabet(),
    }
    pieces = (piece for text in texts for piece in split_long(text))
    bpe.train_from_iterator(pieces, trainers.BpeTrainer(vocab_size=vocab_size, show_progress=False, **options))
    single = f"{BOS} $A" if decoder else f"{BOS} $A {EOS}"
    bpe.post_processor = processors.TemplateProcessing(
        single=single, pair=f"{single} $B:1 {EOS}:1", special_tokens=[(BOS, 1), (EOS, 2)]
    )
    inputs = ["input_ids", "attention_mask", *([] if decoder else ["token_type_ids"])]
    return PreTrainedTokenizerFast(
        tokenizer_object=bpe, pad_token=PAD, bos_token=BOS, eos_token=EOS, model_input_names=inputs
    )
