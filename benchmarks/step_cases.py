"""Five micro-batches at real sizes, which `step_counts.py` counts and `gpu_steps.py` times. All weights are random."""

import random
from dataclasses import dataclass

import transformers

SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
SIZES += ("head_dim", "vocab_size")
TOKENS = 256  # rows use only the first tokens, so that any tokenizer will do


@dataclass
class Case:
    title: str
    family: str
    shape: tuple
    rows: int
    lora: bool = False
    tied: bool = True


CASES = {
    "1b": Case("Llama 3.2 1B, all weights", "llama", (16, 2048, 8192, 32, 8, 64, 128256), 32),
    "8b": Case("Llama 3.1 8B, LoRA", "llama", (32, 4096, 14336, 32, 8, 128, 128256), 16, lora=True, tied=False),
    "0.6b": Case("Qwen3 0.6B, all weights", "qwen3", (28, 1024, 3072, 16, 8, 128, 151936), 8),
    "chat-lora": Case("SmolLM2 135M, LoRA", "llama", (30, 576, 1536, 9, 3, 64, 49152), 8, lora=True),
    "mbart": Case("mBART-50, all weights", "mbart", (12, 1024, 4096, 16, 16, 64, 250054), 32),
}


def config_of(case, **changes):
    sizes = dict(zip(SIZES, case.shape, strict=True)) | changes
    if case.family != "mbart":
        options = {"tie_word_embeddings": case.tied, "max_position_embeddings": 2**17, "pad_token_id": 0}
        return transformers.AutoConfig.for_model(case.family, **sizes, **options, bos_token_id=1, eos_token_id=2)
    side = {"layers": sizes["num_hidden_layers"], "ffn_dim": sizes["intermediate_size"]}
    side["attention_heads"] = sizes["num_attention_heads"]
    sides = {f"{stack}_{name}": size for stack in ("encoder", "decoder") for name, size in side.items()}
    return transformers.MBartConfig(
        **sides, d_model=sizes["hidden_size"], vocab_size=sizes["vocab_size"], scale_embedding=True
    )


def auto_class(case):
    return transformers.AutoModelForSeq2SeqLM if case.family == "mbart" else transformers.AutoModelForCausalLM


def token_rows(case, count):
    """Chats have log-normal lengths with a median of 200, and half of each is trained. Sentences have 15 to 49."""
    draw, rows = random.Random(0), []
    for _ in range(count):
        if case.family == "mbart":
            tokens, labels = (draw.choices(range(4, TOKENS), k=draw.randrange(15, 50)) for _ in range(2))
        else:
            tokens = draw.choices(range(3, TOKENS), k=min(int(draw.lognormvariate(5.3, 0.7)) + 2, 1024))
            labels = [-100] * (len(tokens) // 2) + tokens[len(tokens) // 2 :]
        rows.append({"input_ids": tokens, "labels": labels})
    return rows
