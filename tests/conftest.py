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
