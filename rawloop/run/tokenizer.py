"""The tokenizer and the config that a text recipe's flags name, or new ones."""

from collections.abc import Iterable
from typing import Any

from transformers import AutoConfig, AutoTokenizer

from rawloop.errors import UsageError, say
from rawloop.models.scratch import scratch_config, train_tokenizer
from rawloop.run.flags import Flags, RecipeFlags
from rawloop.run.models import from_pretrained


def config_and_tokenizer(args: RecipeFlags, texts: Iterable[str], *, decoder: bool) -> tuple[Any, Any]:
    """Return those of the model that the flags name; if they name none, new ones fitted to `texts`."""
    if args.model_name_or_path or args.config_name:
        config, tokenizer = from_pretrained(AutoConfig, args), from_pretrained(AutoTokenizer, args)
        if config.is_encoder_decoder:
            raise UsageError(f"--model_name_or_path: {config.model_type} is an encoder-decoder; see mbart_translate.")
        return config, tokenizer

    kind = "Llama" if decoder else "BERT"
    if args.tokenizer_name:
        say(f"No --model_name_or_path: training a small {kind} from scratch.")
        tokenizer = from_pretrained(AutoTokenizer, args)
    else:
        say(f"No --model_name_or_path: training a tokenizer and a small {kind} from scratch.")
        tokenizer = train_tokenizer(texts, args.scratch_vocab_size, decoder=decoder)
    return scratch_config(tokenizer, decoder=decoder, **scratch_shape(args)), tokenizer


def scratch_shape(args: RecipeFlags) -> dict[str, Any]:
    """Return the arguments of `scratch_config` that the flags settle."""
    sizes = {"width": args.scratch_width, "layers": args.scratch_layers, "max_length": args.max_length}
    return sizes | {"dropout": args.scratch_dropout}


def early_tokenizer(args: Flags) -> Any:
    """Return a tokenizer with the run's special tokens and chat template, for a reader that depends on those."""
    if isinstance(args, RecipeFlags) and (args.model_name_or_path or args.tokenizer_name):
        return from_pretrained(AutoTokenizer, args)
    return train_tokenizer([], 0, decoder=True)
