"""Write one folder of tensors from all ranks at once, and if wanted while training goes on.

Each rank writes files of its own into a hidden folder, and then a report with their checksums. Rank 0 waits for the
reports and publishes the folder. That needs no collective, so a thread can do it.
"""

import atexit
import json
import math
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from itertools import zip_longest
from pathlib import Path
from threading import Event
from typing import Any
from uuid import uuid4

import torch
from torch import Tensor

from rawloop.checkpoint.run_folder import begin_staging, publish, saving
from rawloop.checkpoint.tensorfile import INDEX, gathered, in_file_order, write_tensors
from rawloop.checkpoint.weights import DIFFUSERS_WEIGHTS, WEIGHTS
from rawloop.cutting import balance, fill_in_turn
from rawloop.distributed import gather_in_order, on_rank_zero, rank_and_world
from rawloop.errors import UsageError, printable, say

STATE_TENSORS = "state.safetensors"
SPLITTABLE = (WEIGHTS, DIFFUSERS_WEIGHTS, STATE_TENSORS)
PART_BYTES = 2**30  # a smaller file is not split
BACKGROUND_BYTES = 2**27  # a smaller folder is written at once
ALIGNMENT = 64  # bytes can be viewed as a wider type only at a multiple of that type's size
SECONDS_TO_WAIT_FOR_REPORTS, SECONDS_TO_WAIT_WHEN_FAILING = 3600, 20
Files = Mapping[str, Mapping[str, Tensor]]
_pending: list[Future[None]] = []  # at most one; the interpreter waits for it before it exits
_abandoned = Event()
_buffers: dict[int, Tensor] = {}  # at most one, under its size


def write_files(
    folder: Path,
    files: Files,
    manifest: dict[str, Any],
    write_small_files: Callable[[Path], None],
    may_be_infinite: set[str],
    *,
    shard_bytes: int | None = None,
    background: bool = False,
    afterwards: Callable[[], None] = lambda: None,
) -> None:
    """Write `folder`, whole or not at all. Every rank must call it. Rank 0 then calls `afterwards`.

    The model and the state are cut into one part for each rank, or with `shard_bytes` into parts of at most that size.
    In the `background`, this returns once each rank has copied its share to host memory.
    """
    files = {name: in_file_order(layout) for name, layout in files.items()}
    wait_for_save()
    background = background and sum(map(_size, files.values())) >= BACKGROUND_BYTES
    rank, token = rank_and_world()[0], on_rank_zero(lambda: uuid4().hex)
    staging = on_rank_zero(partial(begin_staging, folder, token))
    # A node that does not share rank 0's storage writes nothing.
    writers = [number for number, sees in enumerate(gather_in_order({rank: (staging / token).exists()})) if sees]
    if shard_bytes:  # an export's tensors are worked out a layer at a time, so they must be asked for in order
        writers = writers[:1]
    parts, indexes = _split(files, len(writers), shard_bytes)
    shares: dict[int, Files] = {writer: {} for writer in writers}
    for name, layout in sorted(parts.items(), key=lambda item: -_size(item[1])):
        writer = min(writers, key=lambda number: sum(map(_size, shares[number].values())))
        shares[writer] = {**shares[writer], name: layout}
    reports = {writer: f"{token}-{writer}" for writer, share in shares.items() if share}
    values = _own_values(shares, rank)
    if background:
        values = iter(_host_copies(values, shares.get(rank, {})))
    else:
        _buffers.clear()

    def write_small() -> None:  # not in the thread, because the loop goes on using the tokenizer
        with saving(folder, staging):
            write_small_files(staging)
            for name, index in indexes.items():
                (staging / name).write_text(json.dumps(index), encoding="utf-8")
            for report in reports.values():  # filled in place, so that a full disk can still be reported
                (staging / report).write_bytes(b" " * 2**12)

    def write() -> None:
        if rank in reports:
            _write_share(staging, shares[rank], values, may_be_infinite, reports[rank])
        deque(values, maxlen=0)  # after a failed write, the other ranks are still waiting in the gathers

    def finish() -> None:
        with saving(folder, staging):
            measured = _collect_reports(staging, [*reports.values()])
            (staging / token).unlink()
            publish(staging, folder, manifest, measured)
        afterwards()

    def write_and_finish() -> None:
        write()
        if rank == 0:
            try:
                finish()
            except UsageError as error:
                say(f"warning: {error} The run stops at its next save.")
                raise

    on_rank_zero(write_small)
    if background:
        pool = ThreadPoolExecutor(1)
        _pending.append(pool.submit(write_and_finish))
        pool.shutdown(wait=False)
    else:
        write()
        on_rank_zero(finish)


def wait_for_save() -> None:
    """Wait for a checkpoint that is being written in the background, or raise its error. Every rank must call it."""
    if _pending:
        future = _pending.pop()
        on_rank_zero(future.result)
        future.result()


@atexit.register
def _fail_if_the_last_save_did() -> None:
    """A loop may end without waiting. Python has joined the writer by now, and would exit as if all were well."""
    if _pending and (error := _pending[0].exception()):
        print(printable(f"error: {error}"), file=sys.stderr, flush=True)
        sys.stdout.flush()
        os._exit(1)  # the only way for such a handler to set the status


def abandon_writer() -> None:
    """For a run that is failing: let a folder be finished, but do not wait long for ranks that may be dead."""
    if _pending:
        wait(_pending, timeout=SECONDS_TO_WAIT_WHEN_FAILING)
        _abandoned.set()
        wait([_pending.pop()])
        _abandoned.clear()


def _size(layout: Mapping[str, Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in layout.values())


def _split(files: Files, writers: int, shard_bytes: int | None) -> tuple[Files, dict[str, Any]]:
    """Return the files with large ones in parts, and for each of those the index that `from_pretrained` reads."""
    parts, indexes = dict(files), {}
    for name in (name for name in files if name in SPLITTABLE):
        layout = files[name]
        sizes = {key: _size({key: tensor}) for key, tensor in layout.items()}
        pieces = fill_in_turn(sizes.items(), shard_bytes) if shard_bytes else _evenly(sizes, writers)
        if (count := len(pieces)) < 2:
            continue
        names = [name.replace(".", f"-{number:05}-of-{count:05}.") for number in range(1, count + 1)]
        places = {key: part for part, piece in zip(names, pieces, strict=True) for key in piece}
        del parts[name]
        parts |= {part: {key: tensor for key, tensor in layout.items() if places[key] == part} for part in names}
        indexes[name + INDEX] = {"metadata": {"total_size": _size(layout)}, "weight_map": places}
    return parts, indexes


def _evenly(sizes: Mapping[str, int], writers: int) -> list[list[str]]:
    """Return the tensors of each part, so that every writer has about as much to write."""
    keys, costs = sorted(sizes, key=lambda key: -sizes[key]), sorted(sizes.values(), reverse=True)
    count = min(writers, math.ceil(sum(costs) / PART_BYTES), len(keys))
    return [[keys[at] for at in piece] for piece in balance(range(len(keys)), costs, count, len(keys))]


def _own_values(shares: Mapping[int, Files], rank: int) -> Iterator[Tensor]:
    """Yield this rank's tensors whole. Each round gathers one for every writer, so that they all write at once."""
    queues = [[tensor for layout in share.values() for tensor in layout.values()] for share in shares.values()]
    for tensors in zip_longest(*queues):
        mine = None
        for writer, tensor in zip(shares, tensors, strict=True):
            if tensor is not None:
                value = gathered(tensor)
                mine = value if writer == rank else mine
        if mine is not None:
            yield mine


def _host_copies(values: Iterator[Tensor], share: Files) -> list[Tensor]:
    """Copy the values into one buffer. It is kept for the next save, because new memory costs more than the copy."""
    tensors = [tensor for layout in share.values() for tensor in layout.values()]
    sizes = [-(-tensor.numel() * tensor.element_size() // ALIGNMENT) * ALIGNMENT for tensor in tensors]
    if sum(sizes) not in _buffers:
        _buffers.clear()
        _buffers[sum(sizes)] = torch.empty(sum(sizes), dtype=torch.uint8, device="cpu")
    return [
        place.view(value.dtype)[: value.numel()].view(value.shape).copy_(value.detach())
        for value, place in zip(values, _buffers[sum(sizes)].split(sizes), strict=True)
    ]


def _write_share(staging: Path, share: Files, values: Iterator[Tensor], may_be_infinite: set[str], report: str) -> None:
    def checked(layout: Mapping[str, Tensor]) -> Iterator[Tensor]:
        for name, value in zip(layout, values, strict=False):
            # Broken weights must not be exported, nor push the last good checkpoint out.
            is_checked = name not in may_be_infinite and value.is_floating_point() and value.element_size() > 1
            if is_checked and value.numel() and not all(map(math.isfinite, value.aminmax())):
                raise UsageError(f"the weight {name} is not finite. Try a lower --learning_rate, or fp32")
            yield _rounded(name, value, layout[name].dtype)

    outcome: Any = "a rank failed to write its part"
    try:
        outcome = {name: write_tensors(staging / name, layout, checked(layout)) for name, layout in share.items()}
    except (OSError, UsageError) as error:
        outcome = str(getattr(error, "strerror", None) or error)
    finally:
        with (staging / report).open("r+", encoding="utf-8") as file:
            file.write(json.dumps(outcome))
        (staging / report).rename(staging / f"{report}.done")


def _rounded(name: str, value: Tensor, dtype: torch.dtype) -> Tensor:
    """Only the rank that writes a tensor rounds it, so that an overflow is reported like any failed write."""
    rounded = value.to(dtype)
    if rounded is not value and (lost := value[rounded.isinf() & value.isfinite()]).numel():
        kind = str(dtype).removeprefix("torch.")
        raise UsageError(f"{name} holds {lost[0].item():g}, which overflows {kind}. Use --export_dtype bf16 or fp32")
    return rounded


def _collect_reports(staging: Path, reports: list[str]) -> dict[str, dict[str, int]]:
    deadline = time.monotonic() + SECONDS_TO_WAIT_FOR_REPORTS
    # Listing the folder makes a network file system look again.
    while missing := {f"{report}.done" for report in reports} - set(os.listdir(staging)):
        if time.monotonic() > deadline or _abandoned.is_set():
            raise UsageError(f"rank {min(missing).removesuffix('.done').rpartition('-')[2]} did not finish its part")
        time.sleep(0.01)
    measured: dict[str, dict[str, int]] = {}
    for path in (staging / f"{report}.done" for report in reports):
        outcome = json.loads(path.read_bytes())
        if isinstance(outcome, str):
            raise UsageError(outcome)
        measured |= outcome
        path.unlink()
    return measured
