"""Record a decoding step once for each shape, and replay it, so that the host need not launch its kernels."""

from collections.abc import Callable
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from rawloop.errors import say
from rawloop.packing import to_device

Inputs = dict[str, Tensor]
_UNRECORDABLE: WeakSet[Any] = WeakSet()


class CudaRecorder:
    def __init__(self) -> None:
        self.pool: Any = None  # the graphs never run at once, so they share their memory

    def __call__(self, step: Callable[[], Tensor]) -> tuple[Callable[[], Any], Tensor]:
        """Return a function that replays the step, and the tensor in which it leaves the step's result."""
        graph, mode = torch.cuda.CUDAGraph(), torch.cuda.get_sync_debug_mode()
        # The outer context restores the stream after a failure. Other threads, such as NCCL's, may go on using CUDA.
        with (
            torch.cuda.stream(torch.cuda.current_stream()),
            torch.cuda.graph(graph, self.pool, capture_error_mode="thread_local"),
        ):
            try:
                # A host read would leave the capture broken, so in the first one torch is asked to refuse it.
                torch.cuda.set_sync_debug_mode(mode if self.pool else "error")
                result = step()
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        self.pool = graph.pool()
        return graph.replay, result


RECORDERS: dict[str, Any] = {"cuda": CudaRecorder}


def can_record(model: Any) -> bool:
    return model.device.type in RECORDERS and model not in _UNRECORDABLE


class Graphs:
    """A graph holds the addresses of the cache and the weights, so it must be dropped when any of them moves."""

    def __init__(self, model: Any) -> None:
        self.model, self.device, self.record = model, model.device, RECORDERS[model.device.type]()
        self.recorded: dict[torch.Size, tuple[Callable[[], Any], Inputs]] = {}

    def load(self, step: Callable[..., Tensor], inputs: Inputs) -> tuple[Callable[[], Any], Inputs] | None:
        """Return a replay of the step and the tensors that it reads, filled with these inputs; None if that fails."""
        if (shape := inputs["table"].shape) not in self.recorded:
            try:
                self.recorded[shape] = self._checked(step, inputs)
            except RuntimeError as error:
                say(f"Sampling is slower, because its step cannot be replayed ({error!r:.120}).")
                _UNRECORDABLE.add(self.model)
                return None
        self._fill(self.recorded[shape][1], inputs)
        return self.recorded[shape]

    def _checked(self, step: Callable[..., Tensor], inputs: Inputs) -> tuple[Callable[[], Any], Inputs]:
        # These trial steps write their states to the spare slot. Writing the same keys again does no harm.
        trial = inputs | {"next_slots": torch.zeros_like(inputs["next_slots"])}
        fixed = {name: torch.empty_like(tensor, device=self.device) for name, tensor in inputs.items()}
        expected = step(**self._fill(fixed, trial)).float()  # this also warms up the kernels
        self._fill(fixed, trial)
        replay, logits = self.record(lambda: step(**fixed))
        self._fill(fixed, trial)
        logits.zero_()
        replay()
        errors = (logits - expected).nan_to_num().norm(dim=1) / expected.nan_to_num(neginf=0).norm(dim=1)
        # Padding is left out. The median, because experts add in any order, which may reroute a token in 16 bits.
        if not errors[: int(inputs["next_slots"].count_nonzero())].median() <= 1e-4 + 4 * torch.finfo(logits.dtype).eps:
            raise RuntimeError("the replay differs from the plain step")
        return replay, fixed

    def _fill(self, fixed: Inputs, inputs: Inputs) -> Inputs:
        for name, tensor in to_device(inputs, self.device).items():
            fixed[name].copy_(tensor)
        return fixed
