"""The process group, and the few collectives that a loop needs. All of it also works in a single process."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar
from uuid import uuid4

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rawloop.errors import UsageError

T = TypeVar("T")


def ddp_setup(*, timeout: float = 1800) -> tuple[int, int, torch.device]:
    """Join the process group and return `(rank, world size, device)`. Every rank must call it.

    Without torchrun there is one rank. A collective fails after waiting `timeout` seconds.
    """
    _ask_for_huge_pages()
    rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if dist.is_initialized():
        rank, world = rank_and_world()
    # Without LOCAL_RANK, as under mp.spawn, each machine's ranks are taken to follow one another.
    device = _pick_device(int(os.environ.get("LOCAL_RANK", rank % max(torch.cuda.device_count(), 1))), world)
    if not dist.is_initialized():
        wait = timedelta(seconds=timeout)
        store: dist.Store = dist.HashStore()
        if world > 1:
            launcher_store, _, _ = next(dist.rendezvous("env://", rank, world, timeout=wait))
            store = _fresh_store(launcher_store, rank, world, timeout)
        backend, device_id = ("nccl", device) if device.type == "cuda" else ("gloo", None)
        dist.init_process_group(backend, store=store, rank=rank, world_size=world, timeout=wait, device_id=device_id)
    return rank, world, device


def _ask_for_huge_pages() -> None:
    """Large CPU tensors get fresh memory at every step, and faulting it in 4 KB at a time is slow.

    torch reads this when it makes its first tensor, so it has no effect after that.
    """
    with suppress(OSError):
        if "[madvise]" in Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text():
            os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def _fresh_store(store: dist.Store, rank: int, world: int, timeout: float) -> dist.Store:
    """Agree on a key prefix that no earlier attempt used.

    The launcher's store outlives a restart, so ranks would dial their dead predecessors. The restart count will not
    do as the prefix: a node that restarts because another one failed does not count it.
    """
    mine, deadline = uuid4().hex, time.monotonic() + timeout
    if rank > 0:
        store.set(f"rawloop/asking/{rank}", mine)
        prefix = store.get(f"rawloop/answer/{mine}").decode()
        store.set(f"{prefix}/joined/{rank}", "")
        return dist.PrefixStore(prefix, store)
    for other in range(1, world):
        while not store.check([f"{mine}/joined/{other}"]):  # the question on file may be the predecessor's
            store.set(f"rawloop/answer/{store.get(f'rawloop/asking/{other}').decode()}", mine)
            if time.monotonic() > deadline:
                raise UsageError(f"Rank {other} did not join within {timeout:g} seconds.")
            time.sleep(0.005)
    return dist.PrefixStore(mine, store)


def _pick_device(local_rank: int, world: int) -> torch.device:
    if torch.cuda.is_available():
        if local_rank >= torch.cuda.device_count():
            raise UsageError(f"This machine has {torch.cuda.device_count()} GPU(s): lower torchrun's --nproc-per-node.")
        torch.cuda.set_device(local_rank)
        return torch.device("cuda", local_rank)
    return torch.device("mps" if world == 1 and torch.backends.mps.is_available() else "cpu")


def rank_and_world() -> tuple[int, int]:
    """Return this process's rank, and the number of ranks."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def any_rank(*flags: Tensor | bool) -> list[bool]:
    """Return, for each flag, whether any rank raised it: one collective and one host read. Every rank must call it."""
    return [count > 0 for count in sum_over_ranks(*flags)]


def stack_scalars(*values: Tensor | float) -> Tensor:
    """Return the values as one fp64 tensor that `dist.all_reduce` takes, wherever they are. No host read."""
    # A group that the user began without naming a backend may have only NCCL, yet not report that name.
    on_gpu = dist.is_initialized() and "cuda:nccl" in dist.get_backend_config()
    device = torch.device("cuda" if on_gpu else "cpu")
    # torch.full fills on the device; torch.tensor would wait for a copy from the host.
    return torch.stack(
        [
            value.detach().to(device).double().reshape(())
            if isinstance(value, Tensor)
            else torch.full((), value, dtype=torch.float64, device=device)
            for value in values
        ]
    )


def sum_over_ranks(*values: Tensor | float) -> list[float]:
    """Return each scalar summed over the ranks, with one collective and one host read. Every rank must call it."""
    totals = stack_scalars(*values)
    if rank_and_world()[1] > 1:
        dist.all_reduce(totals)
    return totals.tolist()


def gather_in_order(results: dict[int, T]) -> list[T]:
    """Merge every rank's `{row number: result}` into one list, in row order. Every rank must call it."""
    parts = [results] * rank_and_world()[1]
    if len(parts) > 1:
        dist.all_gather_object(parts, results)
    merged = {row: result for part in parts for row, result in part.items()}
    return [merged[row] for row in sorted(merged)]


def on_rank_zero(work: Callable[[], T]) -> T:
    """Run `work` on rank 0, and give every rank its result or its `UsageError`. Every rank must call it."""
    rank, world = rank_and_world()
    if world == 1:
        return work()
    outcome: list[Any] = [None]
    if rank == 0:
        try:
            outcome = [work()]
        except UsageError as error:
            outcome = [error]
    dist.broadcast_object_list(outcome)
    if isinstance(outcome[0], UsageError):
        raise outcome[0]
    return outcome[0]


def repeated_blocks(net: nn.Module) -> list[nn.Module]:
    """Return the members of the outermost `nn.ModuleList`s: in a transformer, its layers."""
    blocks: list[nn.Module] = []
    for child in net.children():
        if isinstance(net, nn.ModuleList) and not isinstance(child, nn.ModuleList):
            blocks.append(child)
        else:
            blocks += repeated_blocks(child)
    return blocks


def is_sharded(tensor: Tensor) -> bool:
    """Whether this is a DTensor; importing that class just to ask would add a second to every start."""
    return hasattr(tensor, "device_mesh")


def local_part(tensor: Any) -> Tensor:
    return tensor.to_local() if is_sharded(tensor) else tensor


def shard_like(tensor: Tensor, like: Any) -> Tensor:
    """Return this rank's part of a whole tensor, if `like` is sharded and has as many rows. Only that part is read."""
    if like is None or not is_sharded(like) or (like.ndim > 1, like.shape[:1]) != (tensor.ndim > 1, tensor.shape[:1]):
        return tensor
    from torch.distributed.tensor import DTensor, Shard, distribute_tensor

    mesh = like.device_mesh
    if like.placements != (Shard(0),):
        return distribute_tensor(tensor, mesh, like.placements, src_data_rank=None)
    first = min(-(-len(tensor) // mesh.size()) * mesh.get_local_rank(), len(tensor))
    local = tensor.narrow(0, first, len(like.to_local())).to(like.device)
    stride = torch.empty(tensor.shape, device="meta").stride()
    return DTensor.from_local(local, mesh, like.placements, shape=tensor.shape, stride=stride).to(like.device)
