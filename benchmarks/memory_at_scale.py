"""Will it fit? The peak memory of a rank, from rawloop's own steps on fake tensors, which have shapes but no values.

python benchmarks/memory_at_scale.py                  # the table
python benchmarks/memory_at_scale.py --longest        # the longest row for 8B with LoRA on 80 GB
python benchmarks/memory_at_scale.py --check          # the same method beside a real run of a 360M model on the CPU

It is a simulation: it counts tensors, and not the CUDA context, kernels' workspaces or the allocator's fragments.
"""

import argparse
import gc
import math
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import LlamaConfig, LlamaForCausalLM

import rawloop as rl
from rawloop import loss, run
from rawloop.distributed import local_part
from rawloop.heap import tensors_off_the_heap
from rawloop.models.row_attention import BACKENDS, set_attention
from rawloop.recipes import causal_lm

SHAPES = {  # width, feed-forward width, layers, heads, heads of keys, vocabulary
    "360M": (960, 2560, 32, 15, 5, 49152),
    "7B": (4096, 11008, 32, 32, 32, 32000),
    "8B": (4096, 14336, 32, 32, 8, 128256),
    "70B": (8192, 28672, 80, 64, 8, 32000),
}
ROW = [2048]
ROOM_GIB = 75  # for tensors, on a card of 80 GB
LONG = {"size": "8B", "lora_r": 16}
CASES = {
    "7B, FSDP on 8 ranks, AdamW": {"size": "7B", "ranks": 8},
    "The same with two micro-batches": {"size": "7B", "ranks": 8, "micro_batches": 2},
    "70B, FSDP on 32 ranks, AdamW": {"size": "70B", "ranks": 32},
    "7B, LoRA of rank 16 on one GPU": {"size": "7B", "lora_r": 16},
    "The same on a base stored in fp16": {"size": "7B", "lora_r": 16, "stored": torch.float16},
    "70B, LoRA of rank 16, FSDP on 8 ranks": {"size": "70B", "ranks": 8, "lora_r": 16},
    "7B, LOMO on one GPU, 8 rows of which one is short": {"size": "7B", "lomo": True, "lengths": ROW * 7 + [100]},
    "8B, LoRA on one GPU, a row of 128,000 tokens, offloading": LONG | {"lengths": [128_000], "offload": True},
    "check": {"size": "360M", "lengths": [1024], "half": False},
}


class PeakMemory(TorchDispatchMode):
    """Adds up the storages that are alive after each operation. FSDP frees one by resizing it to nothing."""

    def __init__(self, tensors):
        super().__init__()
        self.storages, self.sizes, self.at_most, self.peak = {}, {}, 0, 0
        self.note(tensors)

    def note(self, tensors):
        for tensor in tensors:
            if isinstance(tensor, torch.Tensor) and tensor.device.type != "meta":
                storage = local_part(tensor).untyped_storage()
                self.at_most += max(0, storage.nbytes() - self.sizes.get(storage._cdata, 0))
                self.storages[storage._cdata], self.sizes[storage._cdata] = StorageWeakRef(storage), storage.nbytes()
        if self.at_most > self.peak + 2**20:  # looking for what has been freed is slow, so wait for a possible peak
            self.storages = {key: ref for key, ref in self.storages.items() if not ref.expired()}
            alive = {key: torch.UntypedStorage._new_with_weak_ptr(ref.cdata) for key, ref in self.storages.items()}
            self.sizes = {key: storage.nbytes() for key, storage in alive.items() if storage is not None}
            self.at_most = sum(self.sizes.values())
            self.peak = max(self.peak, self.at_most)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if any(hasattr(kind, "device_mesh") for kind in types):
            return NotImplemented  # a DTensor calls again with its local tensors
        result = operator(*args, **kwargs or {})
        if not shapes_only:
            self.note(tree_leaves((args, kwargs, result)))
        return result


# The meta device plays the host, since its tensors are not counted.
HOST = SimpleNamespace(
    pack_hook=lambda tensor: [tensor.detach().to("meta")],
    unpack_hook=lambda kept: torch.empty_like(kept[0], device="cpu"),
)
shapes_only = []  # not empty while DTensor works out a result's shape, with whole tensors that a real run never has


def without_counting(function):
    def wrapped(*args, **options):
        shapes_only.append(True)
        try:
            return function(*args, **options)
        finally:
            shapes_only.pop()

    return wrapped


def build(size, ranks, lora_r, lomo, half, stored=None, offload=False):
    """Return the recipe's loss module and optimizer. The probes need values, so their findings are set directly."""
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
    config = LlamaConfig(
        **dict(zip((*names, "vocab_size"), SHAPES[size], strict=True)), tie_word_embeddings=size == "360M"
    )
    flags = {"model_name_or_path": size, "data_path": "none", "gradient_checkpointing": True}
    flags["activation_offloading"] = offload
    args, device = causal_lm.Args(**flags, fsdp=ranks > 1, lora_r=lora_r), torch.device("cpu")
    dtype = torch.bfloat16 if half else torch.float32
    model = LlamaForCausalLM._from_config(
        config, dtype=stored or (dtype if lora_r or lomo or ranks > 1 else torch.float32)
    )
    run.add_lora(model, args, device, dtype)
    set_attention(model, BACKENDS["sdpa"])
    with patch.object(causal_lm, "output_head", lambda model: loss.Head(model.lm_head)):
        net = causal_lm.Loss(model)
    run.apply_model_flags(model, args)
    if ranks > 1:
        rl.shard(net, device, compute_dtype=dtype)
    groups = rl.decay_param_groups(net, 0.0)
    return net, rl.Lomo(groups, 1e-3) if lomo else run.choose_optimizer(args, groups, model)


def take_steps(net, optimizer, lengths, micro_batches, half):
    """Two steps, because the second has the optimizer's state beside its activations."""
    rows = [np.full(length, number) for number, length in enumerate(lengths)]  # so that they share no start
    for _ in range(2):
        with unset_fake_temporarily():  # packing reads the tokens
            batch = rl.pack({"input_ids": rows, "labels": rows}, range(len(rows)))
        if isinstance(optimizer, rl.Lomo):
            with rl.skip_weight_gradients(net):
                rl.lomo_backward(net(batch), optimizer, max_norm=1.0)
            continue
        for number in range(1, micro_batches + 1):
            with rl.sync_gradients(net, number == micro_batches):
                with torch.autocast("cpu", torch.bfloat16, enabled=half):
                    total = net(batch)
                total.backward()
        rl.clip_gradients(net.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def simulate(size, ranks=1, lora_r=0, lomo=False, half=True, lengths=ROW, micro_batches=1, stored=None, offload=False):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor._sharding_prop import ShardingPropagator

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    mesh, propagate = init_device_mesh("cpu", (ranks,)), "_propagate_tensor_meta_non_cached"
    with ExitStack() as stack:
        stack.enter_context(patch("torch.distributed.device_mesh.init_device_mesh", lambda *_: mesh))
        stack.enter_context(
            patch.object(ShardingPropagator, propagate, without_counting(getattr(ShardingPropagator, propagate)))
        )
        stack.enter_context(patch("rawloop.lomo.backward.sum_over_ranks", lambda *values: [1.0] * len(values)))
        stack.enter_context(patch.object(torch.nn.Module, "to", lambda module, *_, **__: module))  # fakes cannot move
        stack.enter_context(patch("rawloop.models.lora.unlearnt_stops", lambda model: []))  # these two need values
        stack.enter_context(patch("rawloop.models.merging.page_out", lambda tensor: None))
        stack.enter_context(patch("rawloop.models.training_mode.save_on_cpu", lambda pin_memory: HOST))
        if half:  # slices of logits as large as a GPU's
            stack.enter_context(patch.object(loss, "CPU_LOGITS", loss.ACCELERATOR_LOGITS))
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        net, optimizer = build(size, ranks, lora_r, lomo, half, stored, offload)
        gc.collect()
        with PeakMemory([*net.parameters(), *net.buffers()]) as memory:
            take_steps(net, optimizer, lengths, micro_batches, half)
    return memory.peak


def measure(size, lengths, half):
    """Return how far a real run raises the process's peak memory."""

    def status(field):
        return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024

    SHAPES["tiny"] = (64, 64, 1, 2, 2, 64)
    take_steps(*build("tiny", 1, 0, False, half), [8], 1, half)  # so that all the code is loaded
    before = status("VmRSS")
    with tensors_off_the_heap(True):  # as a GPU's allocator reports it: without what has been freed
        take_steps(*build(size, 1, 0, False, half), lengths, 1, half)
    return status("VmHWM") - before


def longest_row(offload):
    """The peak grows in a straight line, so two lengths give the answer. A third run checks it."""

    def peak(length):
        result = simulate(**LONG, lengths=[length], offload=offload) / 2**30
        dist.destroy_process_group()
        return result

    short, long = peak(50_000), peak(100_000)
    length = 1000 * int(50 + 50 * (ROOM_GIB - short) / (long - short))
    assert peak(length) <= ROOM_GIB
    return length


def in_own_process(*words):
    output = subprocess.run([sys.executable, __file__, *words], check=True, stdout=subprocess.PIPE, text=True).stdout
    return int(output.split()[-1]) / 2**30


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--case", choices=CASES, help="print only this case's peak, in bytes")
    parser.add_argument("--real", action="store_true", help="run that case with real tensors")
    parser.add_argument("--check", action="store_true")
    parser.add_argument("--longest", action="store_true")
    args = parser.parse_args()
    if args.case:
        print((measure if args.real else simulate)(**CASES[args.case]))
    elif args.longest:
        for offload in (False, True):
            print(f"Longest row {'with' if offload else 'without'} offloading: {longest_row(offload):,} tokens")
    elif args.check:
        simulated, real = in_own_process("--case=check"), in_own_process("--case=check", "--real")
        print(f"Simulated {simulated:.2f} GiB, real {real:.2f} GiB: {simulated / real - 1:+.1%}")
        sys.exit(not math.isclose(simulated, real, rel_tol=0.1))
    else:
        print("| Case | Peak GiB for a rank |\n|---|---|")
        for case in list(CASES)[:-1]:
            print(f"| {case} | {in_own_process(f'--case={case}'):.1f} |", flush=True)


if __name__ == "__main__":
    main()
