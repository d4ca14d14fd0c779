"""Kernel launches and bytes moved by LOMO's update of a Llama 2 of 7B, counted on tensors that have only shapes.

python benchmarks/lomo_traffic.py

Every operator that is no view and no allocation counts as one launch, which reads each tensor that it is given and
writes each that it returns. The gradient's norm is included, and the forward and backward passes are not.
"""

from unittest.mock import patch

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rawloop import AdaLomo, Lomo
from rawloop.optim import sum_of_squares

ONLY_WRITE_THEIR_FIRST = ("copy_", "random_", "uniform_", "zero_", "fill_")


class Traffic(TorchDispatchMode):
    launches = moved = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operator.overloadpacket.__name__
        result = operator(*args, **kwargs)
        if not (operator.is_view or "empty" in name):
            skips_first = name in ONLY_WRITE_THEIR_FIRST or name.startswith("new_") or name.endswith("_like")
            touched = tree_leaves([args[skips_first:], result])
            self.launches += 1
            self.moved += sum(item.nbytes for item in touched if isinstance(item, torch.Tensor))
        return result


def count(kind, dtype, config, weight_decay=0.0):
    """Return the launches and bytes of one update, and the number of weights."""
    with torch.device("meta"):  # like a GPU, it is not the CPU, so it gets a GPU's sizes of slab
        weights = [*transformers.LlamaForCausalLM(config).to(dtype).requires_grad_(False).parameters()]
    optimizer, generator = kind(weights, 0.03, weight_decay=weight_decay), torch.Generator()
    with Traffic() as traffic, patch("torch.Generator", lambda device: generator):  # the meta device has none
        for index, weight in enumerate(weights):
            sum_of_squares([grad := torch.empty_like(weight)])
            optimizer._update(weight, optimizer.param_groups[0], grad, 1.0, index)
    return traffic.launches, traffic.moved, sum(weight.numel() for weight in weights)


def main():
    print("| Rule | Weights | Weight decay | Launches | GB moved | Bytes a weight |\n|---|---|---|---|---|---|")
    cases = [(Lomo, torch.bfloat16, 0.0), (Lomo, torch.bfloat16, 0.01), (Lomo, torch.float16, 0.0)]
    for kind, dtype, decay in [*cases, (AdaLomo, torch.bfloat16, 0.0)]:
        launches, moved, size = count(kind, dtype, transformers.LlamaConfig(), decay)
        name = str(dtype).removeprefix("torch.")
        print(f"| {kind.__name__} | {name} | {decay:g} | {launches:,} | {moved / 1e9:.0f} | {moved / size:.1f} |")


if __name__ == "__main__":
    main()
