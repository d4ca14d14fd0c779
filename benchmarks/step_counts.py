"""What a micro-batch would cost on a GPU, eager and compiled, counted without one.

python benchmarks/step_counts.py [CASE ...]           # kernels, traffic and the least time on an H100
python benchmarks/step_counts.py --host [CASE ...]    # the host's own time, with real depths but tiny widths

The recipes' own losses run on tensors that get no values. Each operator that is not a view counts as a kernel, and so
does each group that the compiler fuses, which it does here as for a CPU.
"""

import argparse
import logging
import statistics
import time
from collections import Counter
from contextlib import ExitStack
from unittest.mock import patch

import peft
import torch
from harness import spread
from step_cases import CASES, TOKENS, auto_class, config_of, token_rows
from torch._inductor import compile_fx, metrics
from torch._inductor.async_compile import AsyncCompile
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import rawloop as rl
from rawloop import attention, compiler, flash, loss
from rawloop.models.lean_lora import make_lean
from rawloop.models.merging import convert_for_training
from rawloop.models.row_attention import BACKENDS, set_attention
from rawloop.models.training_mode import compile_blocks, start_training
from rawloop.recipes import causal_lm
from rawloop.text.translation import pack_pairs

FLOPS, BYTES = 798e12, 3.0e12  # what an H100 reaches each second, in a large product and in a copy
OPTIMIZER_BYTES = 40  # for each weight: the norm reads 4, clipping moves 8, and AdamW 28
NARROW = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
NARROW |= {"head_dim": 8, "vocab_size": TOKENS}
aten = torch.ops.aten


class Count(TorchDispatchMode):
    """Adds up what each operator would cost, and gives it a result of the right shape without running it."""

    def __init__(self):
        super().__init__()
        self.totals = Counter()

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operator.__name__
        given = tensors_in((args, kwargs))
        if operator.is_view or any(word in name for word in ("empty", "unsafe_view", "reinterpret", "set_")):
            return operator(*args, **kwargs)
        if all(one.numel() < 2 or (one.numel() < 2**16 and not one.is_floating_point()) for one in given):
            result = operator(*args, **kwargs)  # positions and the like, whose values matter
        elif operator._schema.is_mutable:
            result = kwargs.get("out", args[0])
        else:
            inputs, options = tree_map_only(torch.Tensor, lambda one: empty_like(one, "meta"), (args, kwargs))
            options |= {"device": "meta"} if "device" in options else {}
            result = tree_map_only(torch.Tensor, lambda one: empty_like(one, "cpu"), operator(*inputs, **options))
        if written := sum(map(size_of, tensors_in(result))):
            read = sum(size_of(one) for one in given if one is not kwargs.get("out") or "addmm" in name)
            if any(word in name for word in ("embedding.", "index_select", "nll_loss_forward", "new_", "_like")):
                read = written  # these read only a small part of their inputs
            self.add(name, read + written, args)
        return result

    def add(self, name, moved, args=()):
        self.totals["kernels"] += 1
        if name.startswith(("mm.", "addmm")):
            left, right = tensors_in(args)[-2:]
            self.totals["products"] += max(2 * left.numel() * right.shape[1] / FLOPS, moved / BYTES)
        else:
            self.totals["attention" if "flash" in name else "traffic"] += moved


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def size_of(tensor):
    return min(tensor.nbytes, tensor.untyped_storage().nbytes())


def empty_like(tensor, device):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def kernel_of(node):
    """A GPU runs an operator on a list of tensors as one kernel, where the compiler for a CPU makes one for each."""
    origins = (origin for part in node.get_nodes() for origin in part.node.origins)
    return next((origin for origin in origins if origin.target is aten._foreach_copy.default), node)


def counting_backend(count):
    """Return a compiler whose graphs add their fused kernels to `count`. Products and attention reach it anyway."""

    def one_graph(*args, **options):
        metrics.reset()
        graph = compile_fx.compile_fx_inner(*args, **options)
        fused = Counter()
        for node, words in metrics.nodes_num_elem:
            if words and not node.is_extern():
                fused[kernel_of(node)] += 4 * words

        def run(inputs):
            for moved in fused.values():
                count.add("fused", moved)
            return graph(inputs)

        run._boxed_call = True
        return run

    return lambda name, graph, inputs: compile_fx.compile_fx(graph, inputs, one_graph, compiler.kernel_options())


def build(case, compiled, **changes):
    """Return causal_lm's loss module. The probes need values, so their findings are set directly."""
    with torch.device("meta"):
        model = auto_class(case).from_config(config_of(case, **changes), dtype=torch.bfloat16)
        if case.lora:
            peft.get_peft_model(model, peft.LoraConfig(r=16, lora_dropout=0.05, target_modules="all-linear"))
            make_lean(model)
    convert_for_training(model, torch.float32 if changes else torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    start_training(model, dropout=True)
    set_attention(model, BACKENDS["sdpa"])
    torch.compiler.reset()
    compiler._compiled.clear()
    compiler.set_compiling(compiled)
    if compiled:
        compile_blocks(model)
    with patch.object(causal_lm, "output_head", lambda model: loss.Head(model.lm_head)):
        return causal_lm.Loss(model)


def batch_of(case, rows):
    data = {name: [torch.tensor(row[name]) for row in rows] for name in ("input_ids", "labels")}
    return pack_pairs(data, range(len(rows)), start_id=2) if case.family == "mbart" else rl.pack(data, range(len(rows)))


def counts(case, compiled):
    net, batch, count = build(case, compiled), batch_of(case, token_rows(case, case.rows)), Count()
    with ExitStack() as stack:
        stack.enter_context(patch.object(compiler, "_make_kernels", counting_backend(count)))
        stack.enter_context(patch.object(AsyncCompile, "cpp_pybinding", lambda *_: lambda *_: None))
        stack.enter_context(patch.object(loss, "CPU_LOGITS", loss.ACCELERATOR_LOGITS))
        stack.enter_context(patch.object(loss, "_has_cublas", lambda tensor: True))
        stack.enter_context(torch._inductor.config.patch(force_disable_caches=True))
        with count:
            with torch.autocast("cpu", torch.bfloat16):
                total = net(batch)
            total.backward()
    assert not compiler._failures, compiler._failures
    totals, trained = count.totals, sum(weight.numel() for weight in net.parameters() if weight.requires_grad)
    seconds = totals["products"] + (totals["traffic"] + totals["attention"] + OPTIMIZER_BYTES * trained) / BYTES
    tokens = len(batch.input_ids) + (len(batch.source.input_ids) if batch.source else 0)
    return tokens, totals["kernels"], totals["traffic"] / 1e9, 1e3 * seconds, 1e3 * totals["products"]


def print_counts(cases):
    torch._logging.set_logs(inductor_metrics=True)  # which makes the compiler count
    logging.getLogger("torch._inductor.compile_fx.__inductor_metrics").addFilter(lambda record: False)
    print(
        "| Micro-batch | Tokens | Kernels | GB of other traffic | Least ms | Of which products |",
        "|---" * 6 + "|",
        sep="\n",
    )
    for case in cases:
        (tokens, *eager), (_, *compiled) = counts(case, False), counts(case, True)
        cells = [f"{before:,.0f} to {after:,.0f}" for before, after in zip(eager, compiled, strict=True)]
        print(f"| {case.title} | {tokens:,} | {' | '.join(cells)} |", flush=True)


def print_host_times(cases):
    """Flash attention is replaced by an operator that only makes its results."""

    def forward(query, *_, **__):
        rows, heads, _ = query.shape
        seeds = [torch.empty(shape, dtype=torch.uint64) for shape in (2, ())]
        return torch.zeros_like(query), query.new_empty(heads, rows), *seeds, query.new_empty(0)

    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", forward, "CPU")
    library.impl("_flash_attention_backward", lambda _, *inputs, **__: tuple(map(torch.zeros_like, inputs[:3])), "CPU")
    attention.suits_flash = lambda *_: True
    torch.set_num_threads(1)

    def least_ms(net, batch):
        times = []
        for _ in range(10):
            began = time.process_time()
            net(batch).backward()
            net.zero_grad()
            times.append(time.process_time() - began)
        return 1e3 * min(times)

    print("| Micro-batch | Eager ms | Compiled ms | Ratio |", "|---" * 4 + "|", sep="\n")
    for case in cases:
        nets = [build(case, compiled, **NARROW) for compiled in (False, True)]
        for weight in (weight for net in nets for weight in [*net.parameters(), *net.buffers()]):
            weight.data.fill_(0.01)
        batch, rounds = batch_of(case, [{"input_ids": [4, 5, 6, 7], "labels": [4, 5, 6, 7]}]), []
        for _ in range(3):
            rounds.append([])
            for compiled, net in enumerate(nets):
                compiler.set_compiling(bool(compiled))
                rounds[-1].append(least_ms(net, batch))
        (eager, compiled), ratios = map(statistics.median, zip(*rounds, strict=True)), [b / a for a, b in rounds]
        print(f"| {case.title} | {eager:.1f} | {compiled:.1f} | {spread(ratios)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; by default all")
    parser.add_argument("--host", action="store_true")
    args = parser.parse_args()
    flash._has_flash, compiler.say = lambda device: True, lambda message: None
    (print_host_times if args.host else print_counts)([CASES[name] for name in args.cases or CASES])


if __name__ == "__main__":
    main()
