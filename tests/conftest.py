import gc
import importlib.util
import os
from contextlib import suppress

import pytest

# Before torch or transformers is imported: tests stay on this machine, on the CPU, one thread a process.
os.environ |= {
    "PJRT_DEVICE": "CPU",
    "XLA_FLAGS": "--xla_backend_optimization_level=0",  # tiny models spend their time compiling
    "TPU_SKIP_MDS_QUERY": "1",
    "OMP_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "GLOO_SOCKET_IFNAME": "lo0" if os.uname().sysname == "Darwin" else "lo",
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
}
os.environ.setdefault("RAWLOOP_TEST_GPUS", os.environ.get("CUDA_VISIBLE_DEVICES", "all"))  # for test_gpu.py
os.environ["CUDA_VISIBLE_DEVICES"] = ""

# A batch job's threads do not interrupt each other on waking, which makes gloo's small collectives four times as quick.
with suppress(AttributeError, OSError):  # only Linux has this
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
gc.set_threshold(20_000)

pytest.register_assert_rewrite("lora_cases", "rounding", "sixteen_bits")

# torch_xla needs a torch of its own, so these run in a second environment: see .ci/run.
collect_ignore = [] if importlib.util.find_spec("torch_xla") else ["test_xla.py"]


def pytest_collection_modifyitems(items):
    for item in items:
        is_left_out = "slow" in item.keywords or "sweep" in item.keywords
        if not is_left_out and "from launch import" not in item.path.read_text(encoding="utf-8"):
            item.add_marker("quick")
    gc.freeze()  # or each full collection would walk all of torch and transformers


@pytest.fixture(scope="session", autouse=True)
def private_caches(tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "caches"  # workers share the samples
    for name in ("RAWLOOP_CACHE", "HF_DATASETS_CACHE", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        os.environ[name] = str(folder / name.lower())


# The fixtures import `tiny` themselves, so that xdist can start its workers without first loading torch.
@pytest.fixture(scope="session")
def pairs_file(tmp_path_factory):
    """23 pairs whose targets have from 1 to 40 words."""
    from tiny import random_pairs, write_jsonl

    return write_jsonl(tmp_path_factory.mktemp("data") / "pairs.jsonl", random_pairs(23))


@pytest.fixture(scope="session")
def mbart_folder(tmp_path_factory):
    from tiny import save_tiny_mbart

    return save_tiny_mbart(tmp_path_factory.mktemp("mbart"), dropout=0.1, encoder_layers=1, decoder_layers=1)


@pytest.fixture(scope="session")
def translate_flags(mbart_folder, pairs_file):
    """A short run in which neither ranks nor micro-batches divide the batch, and the second epoch starts at step 4."""
    return {
        "model_name_or_path": mbart_folder,
        "data_path": pairs_file,
        "eval_fraction": 0,
        "mixed_precision": "no",
        "global_batch_size": 7,
        "per_device_train_batch_size": 3,
        "max_steps": 8,
        "learning_rate": 1e-2,
        "warmup_steps": 2,
        "logging_steps": 1,
    }


@pytest.fixture(scope="session")
def gpt2_folder(tmp_path_factory):
    from tiny import save_tiny

    return save_tiny(tmp_path_factory.mktemp("gpt2"), "gpt2")


@pytest.fixture(scope="session")
def llama_folder(tmp_path_factory):
    from tiny import save_tiny

    return save_tiny(tmp_path_factory.mktemp("llama"), "llama", dropout=0.0)


@pytest.fixture
def lm_flags(llama_folder, tmp_path):
    """Three steps on rows that any recipe for causal models can read."""
    from text_cases import ROWS_FOR_ANY_RECIPE
    from tiny import write_jsonl

    return {
        "model_name_or_path": llama_folder,
        "data_path": write_jsonl(tmp_path / "rows.jsonl", ROWS_FOR_ANY_RECIPE),
        "output_dir": tmp_path / "run",
        "eval_fraction": 0,
        "mixed_precision": "no",
        "global_batch_size": 4,
        "max_steps": 3,
        "learning_rate": 0.01,
        "logging_steps": 1,
    }


@pytest.fixture
def causal_flags(translate_flags, tmp_path):
    """The run of `translate_flags`, for causal_lm.py."""
    from text_cases import prepare_case

    return prepare_case("causal_lm", translate_flags, tmp_path)[1]


@pytest.fixture
def t5_folder(tmp_path):
    from tiny import sentencepiece_tokenizer, tiny_seq2seq

    tokenizer = sentencepiece_tokenizer()
    tokenizer.save_pretrained(tmp_path / "t5")
    tiny_seq2seq("t5", len(tokenizer)).save_pretrained(tmp_path / "t5")
    return str(tmp_path / "t5")


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    from chat_cases import CHAT_TOKENS
    from tiny import byte_tokenizer, save_model

    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": CHAT_TOKENS, "eos_token": "<|im_end|>"})
    tokenizer.chat_template = "{% for m in messages %}<|im_start|>{{ m.role + '\n' + m.content }}<|im_end|>{{ '\n' }}"
    tokenizer.chat_template += "{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
    return save_model(tmp_path_factory.mktemp("chat"), tokenizer, max_position_embeddings=2048)


@pytest.fixture
def file_flags(chat_model, tmp_path):
    """Return the flags that read a file of `faults/`, or a list of rows, with `chat_model`."""
    from chat_cases import FAULTS, template
    from tiny import write_jsonl

    def call(data, template_name=None, **changes):
        path = write_jsonl(tmp_path / "rows.jsonl", data) if isinstance(data, list) else FAULTS / data
        changes |= {"chat_template": template(template_name)} if template_name else {}
        return {"model_name_or_path": chat_model, "data_path": str(path), "eval_fraction": 0} | changes

    return call


@pytest.fixture
def previewed(chat_model, capsys):
    """Return what causal_lm.py's --preview prints of a file; its rows and tokenizer are kept as attributes."""
    from chat_cases import FAULTS

    from rawloop.recipes import causal_lm
    from rawloop.text import lm_data

    def call(path, model=chat_model, **flags):
        args = causal_lm.Args(model_name_or_path=model, data_path=str(FAULTS / path), eval_fraction=0, **flags)
        call.rows, _, call.tokenizer, call.config = lm_data.load_data(args)
        lm_data.preview(call.rows, call.tokenizer)
        call.tokens = [row.tolist() for row in call.rows["input_ids"]]
        return capsys.readouterr().out

    return call


@pytest.fixture(scope="session")
def vision_folder(tmp_path_factory):
    """Two tiny models, five pictures with questions, and rows of text."""
    import numpy as np
    from PIL import Image
    from recipe_cases import QUESTIONS, TEXTS
    from tiny import save_tiny_vision, write_jsonl

    folder, random = tmp_path_factory.mktemp("vision"), np.random.RandomState(0)
    for family in ("llava", "idefics3"):
        save_tiny_vision(folder / family, family)
    for at in range(5):
        Image.fromarray(random.randint(0, 256, (20 + 9 * at, 40, 3), np.uint8)).save(folder / f"{at}.png")
    write_jsonl(folder / "questions.jsonl", QUESTIONS)
    write_jsonl(folder / "texts.jsonl", TEXTS)
    return folder


@pytest.fixture(scope="session")
def video_folder(tmp_path_factory):
    """A tiny Wan pipeline, and clips to train and to evaluate on."""
    from rawloop.samples import shapes

    folder = tmp_path_factory.mktemp("wan")
    shapes.write_pipeline(folder / "pipeline", width=24, patch=2)
    shapes.write_clips(folder / "train.csv", 9, seed=0, frames=19)
    shapes.write_clips(folder / "valid.csv", 3, seed=1, frames=19)
    return folder
