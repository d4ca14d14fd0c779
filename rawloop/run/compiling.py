"""Whether a run compiles, and where the compiler keeps its work."""

import math
import os
from typing import Literal

import torch

from rawloop.compiler import compiles_on, set_compiling
from rawloop.data.cache import cache_dir
from rawloop.errors import say
from rawloop.run.flags import Flags, PrecisionFlags, RunFlags

# Compiling takes about as long as it then saves in this many micro-batches.
FEWEST_FORWARDS = 300


def choose_compiling(args: RunFlags, steps: int, rows_on_a_rank: float) -> None:
    """Settle `--torch_compile` for this process. It goes by the run's whole length, so a resumed run does the same."""
    choice = _asked_for(args)
    if choice == "auto":
        is_long = steps * math.ceil(rows_on_a_rank / args.per_device_train_batch_size) >= FEWEST_FORWARDS
        choice = torch.cuda.is_available() and is_long
        if torch.cuda.is_available() and steps and not is_long:
            say("This run is too short to gain from compiling. --torch_compile true compiles it all the same.")
    set_compiling(choice)
    if choice:
        _keep_the_compilers_cache()


def compiles_layers(args: Flags) -> bool:
    choice = _asked_for(args)
    if choice != "auto":
        return choice
    return compiles_on(torch.device("cuda" if torch.cuda.is_available() else "cpu"))


def _asked_for(args: Flags) -> bool | Literal["auto"]:
    return args.torch_compile if isinstance(args, PrecisionFlags) else False


def _keep_the_compilers_cache() -> None:
    """torch's own folder is a temporary one, which a restarted job may not find.

    The run's folder will not do either: the cache holds code, and opening someone's run must not execute any.
    """
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    name = "TORCHINDUCTOR_CACHE_DIR"
    if os.environ.get(name, default_cache_dir()) == default_cache_dir():  # torch sets the variable as it is imported
        os.environ[name] = str(cache_dir().absolute() / "compiled")
