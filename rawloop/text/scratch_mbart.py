"""A tokenizer and a compact mBART, for training with no pretrained model."""

import math
from collections import Counter
from itertools import chain
from typing import Any

from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import MBart50Tokenizer, MBartConfig, MBartForConditionalGeneration

from rawloop.data.cache import Rows, cached_value
from rawloop.data.long_texts import within_reach
from rawloop.data.prepare import in_pieces, spread
from rawloop.models.loading import scratch_heads

TOKENIZER_SAMPLE_ROWS = 100_000


def train_tokenizer(texts: Rows, vocab_size: int) -> Any:
    """Return an mBART-50 tokenizer for these texts. The same texts always give the same one."""
    uses = cached_value(["mbart pieces", texts.digest, vocab_size], lambda: _count_pieces(texts, vocab_size))
    total = sum(uses.values())
    scored = [(piece, math.log(count / total)) for piece, count in uses.items()]
    # The class replaces the first three entries by its own special tokens.
    return MBart50Tokenizer(vocab=[("<unk>", 0.0), ("<s>", 0.0), ("</s>", 0.0), *scored])


def _count_pieces(texts: Rows, vocab_size: int) -> dict[str, int]:
    # mBART tokenizes with a unigram model, whose trainer gives another result each time. BPE's does not, so it
    # picks the pieces, and their frequencies become the unigram scores.
    sample = within_reach(chain.from_iterable(spread(texts, TOKENIZER_SAMPLE_ROWS).values()), 0)
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Metaspace(), pre_tokenizers.Punctuation()])
    bpe.train_from_iterator(sample, trainers.BpeTrainer(vocab_size=vocab_size, min_frequency=2, show_progress=False))
    uses = Counter(token for some in in_pieces(sample, len) for row in bpe.encode_batch_fast(some) for token in row.ids)
    pieces = sorted(bpe.get_vocab().items(), key=lambda item: item[1])
    return {piece: uses[token] + 1 for piece, token in pieces if uses[token] or len(piece) == 1}


def compact_mbart(vocab_size: int, *, width: int, layers: int, dropout: float, max_length: int) -> Any:
    """Return a small mBART with random weights, for this tokenizer."""
    config = compact_config(vocab_size, width=width, layers=layers, dropout=dropout, max_length=max_length)
    return MBartForConditionalGeneration(config)


def compact_config(vocab_size: int, *, width: int, layers: int, dropout: float, max_length: int) -> Any:
    heads = scratch_heads(width)
    return MBartConfig(
        vocab_size=vocab_size,
        d_model=width,
        encoder_layers=layers,
        decoder_layers=layers,
        encoder_attention_heads=heads,
        decoder_attention_heads=heads,
        encoder_ffn_dim=4 * width,
        decoder_ffn_dim=4 * width,
        max_position_embeddings=max(max_length, 256),
        dropout=dropout,
        scale_embedding=True,
        decoder_start_token_id=2,
        init_std=(3 * width) ** -0.5,  # the stock 0.02 suits width 1024; a narrow model learns far slower from it
    )
