"""Call a function through `torch.compile`, so that a failure to compile costs speed and never the run."""

from collections.abc import Callable, Hashable
from functools import partial
from types import FunctionType
from typing import Any

import torch

from rawloop.errors import say

# One kind of layer needs a few graphs, such as one for a sliding window and one for an input that has no gradient.
# Code that needs more than this depends on the rows' lengths, and would be compiled at every step.
MAX_GRAPHS = 12

_choice: bool | None = None
_compiled: dict[Hashable, Any] = {}
_failures: dict[Hashable, str] = {}


def set_compiling(enabled: bool | None) -> None:
    """Choose whether this process compiles. None, which is how it starts, means on CUDA only."""
    global _choice
    _choice = enabled


def compiles_on(device: torch.device) -> bool:
    return device.type == "cuda" if _choice is None else _choice


def call_compiled(name: str, kind: Any, function: Callable[..., Any], *args: Any) -> Any:
    """Return `function(*args)`, from one graph that serves inputs of any sizes.

    Calls of one `kind` share their graphs. If they cannot be compiled they run as they are, and the run says so once.
    """
    if kind in _failures:
        # Graphs that exist stay in use, because a checkpointed call must be recomputed the way that it first ran.
        with torch.compiler.set_stance("eager_on_recompile"):
            return _compiled.get(kind, function)(*args)
    try:
        if kind not in _compiled:
            _compiled[kind] = _compile(name, function)
        return _compiled[kind](*args)
    except Exception as error:
        is_recomputing = torch._C._current_graph_task_id() != -1  # checkpointing ends that early with an exception
        if is_recomputing or isinstance(error, torch.OutOfMemoryError):
            raise
        reason = f"{type(error).__name__}: {error}".splitlines()[0][:200]
    result = function(*args)  # a mistake in the function itself is raised here, with its own traceback
    if reason not in _failures.values():
        say(f"Could not compile {name}, so it runs more slowly ({reason}).")
    _failures[kind] = reason
    return result


def _compile(name: str, function: Any) -> Any:
    _configure()
    # torch keeps and counts graphs for each code object, so each kind gets a copy of its own.
    copy = FunctionType(function.__code__.replace(), function.__globals__)
    return torch.compile(copy, dynamic=True, fullgraph=True, backend=partial(_make_kernels, name))


def _make_kernels(name: str, graph: Any, inputs: Any) -> Any:
    say(f"Compiling {name} ...")
    return torch._inductor.compile(graph, inputs, kernel_options())


def kernel_options() -> dict[str, Any]:
    from rawloop.casts import BatchCasts  # importing the compiler takes a second

    options: dict[str, Any] = {"post_grad_custom_post_pass": BatchCasts()}
    # This fusion is chosen by the number of tokens, so a batch on the other side of its limits would be compiled anew.
    if hasattr(torch._inductor.config.triton, "mix_order_reduction"):
        options["triton.mix_order_reduction"] = False
    return options


def _configure() -> None:
    import torch._dynamo
    import torch._functorch.config
    import torch._inductor

    dynamo: Any = torch._dynamo.config
    dynamo.recompile_limit = max(dynamo.recompile_limit, MAX_GRAPHS)
    dynamo.specialize_float = True  # or every epsilon and rate would be handed over as a tensor in each call
    dynamo.skip_nnmodule_hook_guards = False  # or a hook that only some layers have would be ignored
    dynamo.optimize_ddp = False  # it would cut a large layer into pieces, though DDP already reduces between layers
    # transformers notes things down as a layer runs, which would otherwise leave a checkpointed layer uncompiled.
    if hasattr(dynamo, "skip_fwd_side_effects_in_bwd_under_checkpoint"):  # not in torch 2.9
        dynamo.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    # Otherwise sizes that happen to be equal in the first batch are taken to be so always.
    torch.fx.experimental._config.use_duck_shape = False
    # A backward pass that cannot be compiled must fail during the forward, where there is still a way back.
    if hasattr(torch._functorch.config, "force_non_lazy_backward_lowering"):  # not in torch 2.9
        torch._functorch.config.force_non_lazy_backward_lowering = True
