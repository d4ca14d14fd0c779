"""Spread a model over the ranks: a copy on each (DDP), or a share of every weight on each (FSDP2)."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from rawloop.distributed import rank_and_world, repeated_blocks, shard_like
from rawloop.errors import UsageError


@contextmanager
def sync_gradients(net: nn.Module, enabled: bool) -> Iterator[None]:
    """Under DDP, reduce gradients over the ranks only if `enabled`. Put both the forward and the backward inside.

    FSDP reduces after every micro-batch, because each rank would otherwise keep the whole model's gradients.
    """
    with net.no_sync() if isinstance(net, DistributedDataParallel) and not enabled else nullcontext():
        yield


def replicate(net: nn.Module, device: torch.device, *, find_unused: bool = True) -> nn.Module:
    """Move `net` to `device` and, if it is trained on several ranks, wrap it in DDP. Every rank must call it.

    Without `find_unused`, every forward must use every trained weight. That spares DDP a search and a host read.
    """
    net.to(device)
    world = rank_and_world()[1]
    if world == 1 or not any(weight.requires_grad for weight in net.parameters()):
        return net
    # The search also stops DDP from regrouping its buckets after the first step. On three or more ranks that would make
    # a resumed run add gradients in another order, and on a CPU it must end with identical weights.
    search = find_unused or (world > 2 and device.type == "cpu")
    return DistributedDataParallel(net, find_unused_parameters=search, gradient_as_bucket_view=True)


def shard(
    net: nn.Module,
    device: torch.device,
    *,
    dtype: torch.dtype | None = None,
    keep_whole: Iterable[nn.Parameter] = (),
    compute_dtype: torch.dtype | None = None,
    cpu_offload: bool = False,
) -> nn.Module:
    """Shard `net` in place with FSDP2, one group for each block and one for the rest. Every rank must call it.

    Each rank copies only its own rows of each weight, so weights that are still mapped from their file are never all in
    memory. They are kept in `dtype`, or with `compute_dtype` in fp32; then they are gathered in that type, and their
    gradients are reduced in fp32. `cpu_offload` keeps the shards in host memory. FSDP leaves `keep_whole` alone and
    does not reduce their gradients, which suits `lomo_backward`.

    Build the optimizer afterwards: the parameters are replaced.
    """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

    if device.type == "mps":
        raise UsageError("fsdp does not run on Apple MPS. Leave it out.")
    mesh, whole = init_device_mesh(device.type, (rank_and_world()[1],)), set(keep_whole)
    options: dict[str, Any] = {"mesh": mesh, "ignored_params": whole}
    if compute_dtype not in (None, torch.float32):
        # Inputs keep their types, and autocast still decides which operations need fp32.
        options["mp_policy"] = MixedPrecisionPolicy(compute_dtype, torch.float32, cast_forward_inputs=False)
    if cpu_offload:
        options["offload_policy"] = CPUOffloadPolicy(pin_memory=device.type == "cuda")

    def kept_type(weight: Tensor) -> torch.dtype:
        is_narrow = compute_dtype and weight.dtype.itemsize == compute_dtype.itemsize  # it is converted when gathered
        if not weight.is_floating_point() or (is_narrow and not weight.requires_grad):
            return weight.dtype
        return dtype or (torch.float32 if compute_dtype else weight.dtype)

    # FSDP shards meta tensors, and the values are copied in afterwards.
    values = {name: weight.detach() for name, weight in net.named_parameters() if weight not in whole}
    for weight in whole:
        weight.data = weight.data.to(device, kept_type(weight))
    for buffer in net.buffers():  # a loader may give all of a file's tensors the type of one of these
        if buffer.is_floating_point() and compute_dtype and not dtype:
            buffer.data = buffer.data.float()
    _replace_weights(net, whole, lambda weight: torch.empty_like(weight, dtype=kept_type(weight), device="meta"))
    for module in [*repeated_blocks(net), net]:
        fully_shard(module, **options)
    home = torch.device("cpu") if cpu_offload else device
    net._apply(lambda tensor: torch.empty_like(tensor, device=home) if tensor.is_meta else tensor)
    with torch.no_grad():
        for name, weight in net.named_parameters():
            if weight not in whole:
                weight.copy_(shard_like(values.pop(name), weight))
    return net


def _replace_weights(net: nn.Module, kept: set[nn.Parameter], make: Any) -> None:
    """Replace every parameter but the `kept` with `make(parameter)`. Tied ones stay tied."""
    made = {weight: nn.Parameter(make(weight), weight.requires_grad) for weight in set(net.parameters()) - kept}
    for module in net.modules():
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            module.register_parameter(name, made.get(weight, weight))
