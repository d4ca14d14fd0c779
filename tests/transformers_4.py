"""Save tiny base models, or read folders, with whichever transformers is first on the path. It imports no rawloop.

python transformers_4.py save FOLDER
python transformers_4.py read RESULT_FILE FOLDER...
"""

import json
import sys
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

WORDS = [first + second for first in "bdfgk" for second in "aeiou"]
TEXT = "ba be<tool>bi bozo<pad2>da de di do du fa fe fi fo fu"
TEMPLATE = "{% for turn in messages %}{{ turn['role'] }}: {{ turn['content'] }}{{ eos_token }}{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}assistant:{% endif %}"
# Large weights, or positions would hardly change the logits.
SHAPE = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
SHAPE |= {"initializer_range": 0.3, "max_position_embeddings": 128}


def byte_tokenizer(kind, folder, **options):
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *WORDS]
    (folder / "vocab.json").write_text(json.dumps({piece: at for at, piece in enumerate(pieces)}))
    (folder / "merges.txt").write_text("#version: 0.2\n" + "".join(f"{word[0]} {word[1]}\n" for word in WORDS))
    ends = dict.fromkeys(("eos_token", "unk_token"), "<|end|>") | {"additional_special_tokens": ["<|turn|>"]}
    return kind(str(folder / "vocab.json"), str(folder / "merges.txt"), **ends, **options)


def llama_config(tokenizer):
    scaling = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    rope = {"rope_theta": 100_000, "rope_scaling": scaling | {"original_max_position_embeddings": 32}}
    ends = dict.fromkeys(("bos_token_id", "eos_token_id"), tokenizer.eos_token_id)
    return transformers.LlamaConfig(vocab_size=len(tokenizer), tie_word_embeddings=True, **SHAPE, **rope, **ends)


def llama(folder):
    tokenizer = byte_tokenizer(transformers.GPT2TokenizerFast, folder, bos_token="<|end|>", chat_template=TEMPLATE)
    return transformers.LlamaForCausalLM(llama_config(tokenizer)), tokenizer


def qwen(folder):
    tokenizer = byte_tokenizer(transformers.Qwen2TokenizerFast, folder, pad_token="<|end|>")
    options = {"rope_theta": 1_000_000, "num_key_value_heads": 1, "eos_token_id": tokenizer.eos_token_id}
    config = transformers.Qwen2Config(vocab_size=len(tokenizer), **SHAPE, **options)
    return transformers.Qwen2ForCausalLM(config), tokenizer


def t5(folder):
    """Its head is not tied, as in Flan-T5, which transformers 5 writes down in another way."""
    pieces = [(piece, 0.0) for piece in ("<pad>", "</s>", "<unk>", "▁", *(f"▁{word}" for word in WORDS))]
    backend = Tokenizer(models.Unigram(pieces, unk_id=2))
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    backend.decoder = decoders.Metaspace()
    backend.post_processor = processors.TemplateProcessing("$A </s>", "$A </s> $B </s>", [("</s>", 1)])
    tokenizer = transformers.T5TokenizerFast(tokenizer_object=backend, extra_ids=2)
    shape = {"d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0}
    options = {"tie_word_embeddings": False, "feed_forward_proj": "gated-gelu"}
    config = transformers.T5Config(vocab_size=len(tokenizer), **shape, **options)
    return transformers.T5ForConditionalGeneration(config), tokenizer


def bert(folder):
    (folder / "vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]))
    tokenizer = transformers.BertTokenizerFast(str(folder / "vocab.txt"))
    return transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=len(tokenizer), **SHAPE)), tokenizer


def llava(folder):
    tokenizer = byte_tokenizer(transformers.GPT2TokenizerFast, folder, bos_token="<|end|>")
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16})
    vision = transformers.CLIPVisionConfig(**SHAPE, image_size=16, patch_size=4)
    config = transformers.LlavaConfig(vision, llama_config(tokenizer), image_token_index=len(tokenizer) - 1)
    processor = transformers.LlavaProcessor(images, tokenizer, 4, "default", num_additional_image_tokens=1)
    return transformers.LlavaForConditionalGeneration(config), processor


def save(folder):
    torch.manual_seed(0)
    for make in (llama, qwen, t5, bert, llava):
        (base := folder / make.__name__).mkdir()
        model, tokenizer = make(base)
        model.bfloat16().save_pretrained(base)
        tokenizer.save_pretrained(base, save_jinja_files=make is llava)  # most bases have theirs in the config


@torch.no_grad()
def behaviour(model, processor):
    """Return what a user would see of a model and its tokenizer."""
    tokenizer = getattr(processor, "tokenizer", processor)
    if processor is tokenizer:
        inputs = tokenizer(TEXT, return_tensors="pt", return_token_type_ids=False)
    else:
        picture = torch.arange(3 * 32 * 32).reshape(3, 32, 32).to(torch.uint8)
        inputs = processor(text="<image>" + TEXT, images=picture, return_tensors="pt")
    tokens = inputs["input_ids"][0].tolist()
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = inputs["input_ids"]
    return {
        "tokens": tokens,
        "text": tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False),
        "pad and end": (tokenizer.pad_token_id, tokenizer.eos_token_id),
        "template": processor.chat_template,
        "classes": model.config.id2label,
        "stops": model.generation_config.eos_token_id if model.can_generate() else None,
        "logits": model.eval()(**inputs).logits,
    }


def read(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    kind = getattr(transformers, config.architectures[0])
    model, report = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report
    auto = transformers.AutoProcessor if hasattr(config, "vision_config") else transformers.AutoTokenizer
    return behaviour(model, auto.from_pretrained(folder))


def read_or_blame(folder):
    try:
        return read(folder)
    except Exception as error:  # so that it fails its own test, and not all of them
        return {"error": repr(error)}


if __name__ == "__main__":
    assert transformers.__version__ == "4.57.6", transformers.__file__
    if sys.argv[1] == "save":
        save(Path(sys.argv[2]))
    else:
        torch.save({folder: read_or_blame(folder) for folder in sys.argv[3:]}, sys.argv[2])
