"""The families that people tune most, as tiny models in the shape in which they are published."""

import re
from typing import NamedTuple

import torch
import transformers
from chat_cases import SPECIAL
from family_cases import LINEAR
from parrot import template_named
from safetensors.torch import load_file, save_file

from rawloop.models.scratch import train_tokenizer


class Family(NamedTuple):
    kind: str  # its `model_type`
    template: str  # by its name in TRL
    stops: list[str]  # those of its generation config; the first is the tokenizer's EOS
    call: str | None  # what it writes to call `tide_at(port="Brest")`, with the token that it then stops at
    answer: str  # and to answer
    text: dict  # its language model's settings
    whole: dict | None = None  # if it has towers, the settings around those
    draft: bool = False  # whether its files hold a draft head, which transformers does not load


SHAPE = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "initializer_range": 0.1}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 131072}
TIED = {"tie_word_embeddings": True}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8}

LLAMA_ROPE = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA = {"rope_parameters": LLAMA_ROPE | {"original_max_position_embeddings": 1024}}
PHI_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 3, "long_factor": [1.0, 4.0, 16.0], "rope_theta": 1e4}
PHI = {"head_dim": 8, "rope_parameters": PHI_ROPE | {"partial_rotary_factor": 0.75}} | TIED
QWEN_ROPE = {"rope_theta": 1e7, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
QWEN = LINEAR | {"linear_num_value_heads": 4, "rope_parameters": QWEN_ROPE, "mtp_num_hidden_layers": 1}
QWEN_EXPERTS = EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 16}
QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
QWEN_WHOLE = {"vision_config": QWEN_TOWER | {"num_position_embeddings": 16}}
QWEN_WHOLE |= {"image_token_id": "<|image_pad|>", "video_token_id": "<|video_pad|>"}
QWEN_WHOLE |= {"vision_start_token_id": "<|vision_start|>", "vision_end_token_id": "<|vision_end|>"}
GEMMA_3 = {"vision_config": TOWER | {"image_size": 28, "patch_size": 14, "vision_use_head": False}}
GEMMA_4 = SLIDING | TIED | {"global_head_dim": 32, "final_logit_softcapping": 3.0}
GEMMA_4_SMALL = GEMMA_4 | {"num_hidden_layers": 4, "layer_types": SLIDING["layer_types"] * 2, "num_kv_shared_layers": 2}
GEMMA_4_SMALL |= {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 1024, "use_double_wide_mlp": True}
GEMMA_4_LARGE = GEMMA_4 | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA_4_LARGE |= {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
GEMMA_4_LARGE |= {"use_bidirectional_attention": "vision"}
GEMMA_4_TOWER = TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 64}
GEMMA_4_SEES = {"vision_config": GEMMA_4_TOWER, "image_token_id": "<|image|>", "video_token_id": "<|video|>"}
GEMMA_4_HEARS = GEMMA_4_SEES | {"vision_config": GEMMA_4_TOWER | {"use_clipped_linears": True}}
GEMMA_4_HEARS |= {"audio_config": TOWER | {"output_proj_dims": 16}, "audio_token_id": "<|audio|>"}
MINISTRAL = {"vision_config": TOWER | {"model_type": "pixtral", "head_dim": 8, "image_size": 28, "patch_size": 14}}
NEMOTRON = {"num_hidden_layers": 3, "hybrid_override_pattern": "M*E", "mamba_num_heads": 4, "mamba_head_dim": 16}
NEMOTRON |= {"ssm_state_size": 8, "n_groups": 2, "chunk_size": 16, "moe_shared_expert_intermediate_size": 16}
ROUTED = EXPERTS | {"n_routed_experts": 4}

SAID = "It is high."
CHATML = ["<|im_end|>", "<|endoftext|>"]
JSON_CALL = '<tool_call>\n{"name": "tide_at", "arguments": {"port": "Brest"}}\n</tool_call><|im_end|>'
XML_CALL = "<tool_call>\n<function=tide_at>\n<parameter=port>\nBrest\n</parameter>\n</function>\n</tool_call><|im_end|>"
THOUGHT = "Let me see.\n</think>\n\n"
QWEN_3_SAYS = CHATML, f"<think>\n{THOUGHT}{JSON_CALL}", f"<think>\n{THOUGHT}{SAID}<|im_end|>"
QWEN_3_5_SAYS = CHATML, THOUGHT + XML_CALL, f"{THOUGHT}{SAID}<|im_end|>"
GEMMA_4_CALL = '<|tool_call>call:tide_at{port:<|"|>Brest<|"|>}<tool_call|><|tool_response>'
GEMMA_4_SAYS = ["<eos>", "<turn|>", "<|tool_response>"], GEMMA_4_CALL, f"{SAID}<turn|>"
HARMONY_CALL = (
    "<|channel|>analysis<|message|>Let me see.<|end|><|start|>assistant<|channel|>commentary to=functions.tide_at "
    '<|constrain|>json<|message|>{"port":"Brest"}<|call|>'
)
HARMONY = ["<|return|>", "<|endoftext|>", "<|call|>"], HARMONY_CALL, f"<|channel|>final<|message|>{SAID}<|return|>"
LLAMA_CALL = '{"name": "tide_at", "parameters": {"port": "Brest"}}<|eot_id|>'
LFM_CALL = '<|tool_call_start|>[tide_at(port="Brest")]<|tool_call_end|><|im_end|>'
GLM_CALL = "Hm.</think><tool_call>tide_at<arg_key>port</arg_key><arg_value>Brest</arg_value></tool_call><|observation|>"
GLM_SAYS = ["<|endoftext|>", "<|user|>", "<|observation|>"], GLM_CALL, f"Hm.</think>{SAID}<|user|>"
MISTRAL_SAYS = ["</s>"], '[TOOL_CALLS]tide_at[ARGS]{"port": "Brest"}</s>', f"{SAID}</s>"

FAMILIES = {
    "Llama 3": Family("llama", "llama3_1", ["<|eot_id|>", "<|eom_id|>"], LLAMA_CALL, f"{SAID}<|eot_id|>", LLAMA),
    "Qwen2.5": Family("qwen2", "qwen2_5", CHATML, JSON_CALL, f"{SAID}<|im_end|>", TIED),
    "Qwen3": Family("qwen3", "qwen3", *QWEN_3_SAYS, TIED),
    "Qwen3 MoE": Family("qwen3_moe", "qwen3", *QWEN_3_SAYS, EXPERTS | {"num_experts": 4}),
    "Qwen3.5": Family("qwen3_5", "qwen3_5_think", *QWEN_3_5_SAYS, QWEN | TIED, QWEN_WHOLE, draft=True),
    "Qwen3.5 MoE": Family("qwen3_5_moe", "qwen3_5_think", *QWEN_3_5_SAYS, QWEN | QWEN_EXPERTS, QWEN_WHOLE, draft=True),
    "Gemma 3": Family(
        "gemma3", "gemma3", ["<eos>", "<end_of_turn>"], None, f"{SAID}<end_of_turn>", SLIDING | TIED, GEMMA_3
    ),
    "Gemma 4": Family("gemma4", "gemma4_v5", *GEMMA_4_SAYS, GEMMA_4_SMALL, GEMMA_4_HEARS),
    "Gemma 4 MoE": Family("gemma4", "gemma4_v10", *GEMMA_4_SAYS, GEMMA_4_LARGE, GEMMA_4_SEES),
    "gpt-oss": Family("gpt_oss", "gptoss", *HARMONY, SLIDING | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "Mistral 3": Family(
        "mistral3",
        "mistral_medium_3_5",
        *MISTRAL_SAYS,
        {"model_type": "ministral3", "max_position_embeddings": 262144},
        MINISTRAL,
    ),
    "Phi-4-mini": Family("phi3", "phi4_mini", ["<|endoftext|>", "<|end|>"], None, f"{SAID}<|end|>", PHI),
    "LFM2.5": Family(
        "lfm2",
        "lfm2_2_5_v2",
        CHATML[:1],
        LFM_CALL,
        f"{SAID}<|im_end|>",
        {"layer_types": ["conv", "full_attention"]} | TIED,
    ),
    "Nemotron 3": Family("nemotron_h", "nemotron_3_nano", *QWEN_3_5_SAYS, NEMOTRON | ROUTED),
    "GLM-4.7": Family("glm4_moe", "glm4_7", *GLM_SAYS, ROUTED),
}


def tokenizer_of(family):
    """It has learnt the template's words, so a prompt with tools is short. What looks like a special token is one."""
    template = template_named(family.template)
    tokenizer = train_tokenizer([template], 800, decoder=True)
    named = [value for value in (family.whole or {}).values() if isinstance(value, str)]
    found = SPECIAL.findall(f"{template} {family.call}") + re.findall(r"\[/?[A-Z_]{4,}]|<\|\"\|>", template)
    special = {token for token in [*found, *named, *family.stops] if "think>" not in token or "|" in token}
    tokenizer.add_special_tokens({"extra_special_tokens": sorted(special), "eos_token": family.stops[0]})
    tokenizer.add_tokens([tag for tag in ("<think>", "</think>", "<tool_call>", "</tool_call>") if tag in template])
    tokenizer.chat_template = template
    return tokenizer


def class_of(family):
    return transformers.AutoModelForImageTextToText if family.whole else transformers.AutoModelForCausalLM


def save_family(folder, family):
    """It is stored in bf16, and has more rows of embeddings than its tokenizer has tokens."""
    tokenizer = tokenizer_of(family)
    number = tokenizer.convert_tokens_to_ids
    settings = SHAPE | {"vocab_size": 1024, "pad_token_id": 0, "bos_token_id": 1, "tie_word_embeddings": False}
    settings |= {"eos_token_id": tokenizer.eos_token_id} | family.text
    if family.whole:
        whole = {name: number(value) if isinstance(value, str) else value for name, value in family.whole.items()}
        settings = whole | {"text_config": settings, "tie_word_embeddings": settings["tie_word_embeddings"]}
    torch.manual_seed(0)
    model = class_of(family).from_config(transformers.AutoConfig.for_model(family.kind, **settings), dtype="bfloat16")
    model.generation_config.eos_token_id = number(family.stops)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if family.draft:
        file = folder / "model.safetensors"
        tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
        save_file(tensors | {"mtp.fc.weight": torch.randn(32, 64).bfloat16()}, file, {"format": "pt"})
    return folder


def save_processor(folder, family):
    """For Qwen3.5 and Gemma 4. A picture becomes a few tokens."""
    if family.kind == "gemma4":
        roles = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
        roles |= {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=roles)
        pictures, video = transformers.Gemma4ImageProcessor(max_soft_tokens=70), transformers.Gemma4VideoProcessor()
        parts, kind = (
            (transformers.Gemma4AudioFeatureExtractor(), pictures, tokenizer, video),
            transformers.Gemma4Processor,
        )
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        pictures = transformers.Qwen2VLImageProcessor(
            patch_size=16, size={"shortest_edge": 64**2, "longest_edge": 96**2}
        )
        parts, kind = (pictures, tokenizer, transformers.Qwen3VLVideoProcessor()), transformers.Qwen3VLProcessor
    kind(*parts, chat_template=tokenizer.chat_template).save_pretrained(folder)
