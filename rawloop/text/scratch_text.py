"""A tokenizer, and the config of a small decoder or encoder, for training with no pretrained model."""

from collections.abc import Iterable
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoTokenizer, BertConfig, LlamaConfig, PreTrainedTokenizerFast

from rawloop.errors import UsageError, say
from rawloop.models.loading import scratch_heads
from rawloop.run.flags import RecipeFlags
from rawloop.run.models import from_pretrained
from rawloop.text.long_texts import split_long

PAD, BOS, EOS = "<pad>", "<s>", "</s>"


def config_and_tokenizer(args: RecipeFlags, texts: Iterable[str], *, decoder: bool) -> tuple[Any, Any]:
    """Return those of the model that the flags name; if they name none, new ones fitted to `texts`."""
    if args.model_name_or_path or args.config_name:
        config, tokenizer = from_pretrained(AutoConfig, args), from_pretrained(AutoTokenizer, args)
        if config.is_encoder_decoder:
            raise UsageError(f"--model_name_or_path: {config.model_type} is an encoder-decoder; see mbart_translate.")
        return config, tokenizer

    if args.tokenizer_name:
        say(f"No --model_name_or_path: training a small {'Llama' if decoder else 'BERT'} from scratch.")
        tokenizer = from_pretrained(AutoTokenizer, args)
        return scratch_config(args, tokenizer, decoder=decoder), tokenizer
    say(f"No --model_name_or_path: training a tokenizer and a small {'Llama' if decoder else 'BERT'} from scratch.")
    tokenizer = train_tokenizer(texts, args.scratch_vocab_size, decoder=decoder)
    return scratch_config(args, tokenizer, decoder=decoder), tokenizer


def scratch_config(args: RecipeFlags, tokenizer: Any, *, decoder: bool) -> Any:
    shape: dict[str, Any] = {
        "vocab_size": len(tokenizer),
        "hidden_size": args.scratch_width,
        "intermediate_size": 4 * args.scratch_width,
        "num_hidden_layers": args.scratch_layers,
        "num_attention_heads": scratch_heads(args.scratch_width),
        "max_position_embeddings": max(args.max_length or 0, 512),
        "initializer_range": (3 * args.scratch_width) ** -0.5,
        "pad_token_id": tokenizer.pad_token_id,
    }
    if decoder:
        ends = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
        return LlamaConfig(**shape, **ends, attention_dropout=args.scratch_dropout, tie_word_embeddings=True)
    return BertConfig(**shape, hidden_dropout_prob=args.scratch_dropout, attention_probs_dropout_prob=0.0)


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
