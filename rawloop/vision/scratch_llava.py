"""The config and processor of a small LLaVA, for training with no pretrained model."""

from collections.abc import Iterable
from typing import Any

import transformers

from rawloop.errors import say
from rawloop.models.scratch import scratch_config, train_tokenizer
from rawloop.text.chat.template import PLAIN_IMAGE_TEMPLATE

IMAGE_SIZE, PATCH_SIZE = 32, 8


def new_config_and_processor(texts: Iterable[str], vocab_size: int, **shape: Any) -> tuple[Any, Any]:
    say("No --model_name_or_path: training a tokenizer and a small LLaVA from scratch.")
    tokenizer = train_tokenizer(texts, vocab_size, decoder=True)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    text = scratch_config(tokenizer, decoder=True, **shape)
    sizes = {name: getattr(text, name) for name in ("hidden_size", "intermediate_size", "num_attention_heads")}
    vision: dict[str, Any] = {"image_size": IMAGE_SIZE, "patch_size": PATCH_SIZE, "vision_use_head": False}
    every_patch: dict[str, Any] = {"vision_feature_select_strategy": "full"}
    config = transformers.LlavaConfig(
        vision_config=transformers.SiglipVisionConfig(**sizes, **vision, num_hidden_layers=1),
        text_config=text,
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        image_seq_length=(IMAGE_SIZE // PATCH_SIZE) ** 2,
        vision_feature_layer=-1,
        **every_patch,
    )
    images = transformers.SiglipImageProcessorPil(size={"height": IMAGE_SIZE, "width": IMAGE_SIZE})
    return config, transformers.LlavaProcessor(
        images, tokenizer, PATCH_SIZE, chat_template=PLAIN_IMAGE_TEMPLATE, **every_patch
    )
