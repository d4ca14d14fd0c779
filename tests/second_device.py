"""A simulated accelerator, which computes on the CPU but keeps CUDA's rules on where tensors must be.

It prints a line at each step and each time that the host would wait for the device. It says nothing of kernels or NCCL.
"""

import runpy
import sys
from contextlib import contextmanager, nullcontext
from functools import cache

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, return_and_correct_aliasing

import rawloop

NAME = "second"
AVAILABLE = hasattr(backend_registration, "_setup_privateuseone_for_python_backend")
READS = ("_local_scalar_dense", "nonzero", "equal", "allclose", "masked_select", "_unique2", "unique_consecutive")
TRANSFERS = ("copy_", "_to_copy", "_has_compatible_shallow_copy_type")


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset()}
        tensor = cls._make_wrapper_subclass(cls, held.shape, dtype=held.dtype, device=f"{NAME}:0", **layout)
        tensor.held = held
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return dispatch(operator, args, kwargs or {})

    def __tensor_flatten__(self):
        return ["held"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return OnDevice(inner["held"])

    def __repr__(self):
        return repr(self.cpu())

    def tolist(self):
        return self.cpu().tolist()


class Factories(TorchDispatchMode):
    """Sees the operators that name the device but take no tensor."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return dispatch(operator, args, kwargs or {})


def is_second(device):
    return device is not None and torch.device(device).type == NAME


def check_places(name, args, tensors):
    """Only scalars and indices may stay on the host."""
    on_host = [tensor for tensor in tensors if not isinstance(tensor, OnDevice)]
    if name in ("index", "index_put", "index_put_", "_index_put_impl_") and isinstance(args[0], OnDevice):
        indices = [index for index in args[1] if index is not None]
        if any(index.dtype == torch.bool or not isinstance(index, OnDevice) for index in indices):
            print("host waits:", name)
        on_host = [tensor for tensor in on_host if not any(tensor is index for index in indices)]
    if any(tensor.ndim or name in ("stack", "cat") or (tensor is args[0] and name[-1] == "_") for tensor in on_host):
        raise RuntimeError(f"{name} got tensors on two devices")


def on_each(kind, function, value):
    """As torch's `tree_map_only`, in a fraction of its time."""
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)([on_each(kind, function, item) for item in value])
    if isinstance(value, dict):
        return {name: on_each(kind, function, item) for name, item in value.items()}
    return function(value) if isinstance(value, kind) else value


def dispatch(operator, args, kwargs):
    on_each(torch.Tensor, (tensors := []).append, (args, kwargs))
    wrappers = {id(tensor.held): tensor for tensor in tensors if isinstance(tensor, OnDevice)}
    name, wanted = operator.overloadpacket.__name__, kwargs.get("device")
    if not wrappers and not is_second(wanted):
        return operator(*args, **kwargs)
    if wrappers and name not in TRANSFERS:
        check_places(name, args, tensors)
    stays = wanted is None or is_second(wanted)
    if name in READS or (name == "_to_copy" and not stays):
        print("host waits:", name)

    plain_args, plain_kwargs = on_each(OnDevice, lambda tensor: tensor.held, (args, kwargs))
    with _disable_current_modes():
        result = operator(*plain_args, **plain_kwargs | ({"device": "cpu"} if is_second(wanted) else {}))
    if name == "copy_" or not stays:
        return args[0] if name == "copy_" else result
    if operator._schema.is_mutable and torch.Tag.inplace_view not in operator.tags:
        return on_each(torch.Tensor, lambda held: wrappers.get(id(held), OnDevice(held)), result)
    result = on_each(torch.Tensor, OnDevice, result)
    is_view = wrappers and any(returned.alias_info for returned in operator._schema.returns)
    return return_and_correct_aliasing(operator, args, kwargs, result) if is_view else result


class FromHost(TorchFunctionMode):
    """`torch.tensor(data, device=...)` goes past the dispatcher, and so does a list in an index."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.Tensor.__getitem__ and isinstance(args[0], OnDevice):
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            args = args[0], tuple(torch.tensor(part) if isinstance(part, list) else part for part in index)
        if function not in (torch.tensor, torch.as_tensor) or not is_second(kwargs.get("device")):
            return function(*args, **kwargs)
        if not isinstance(args[0], OnDevice):
            print("host waits: a blocking copy")
        return function(*args, **kwargs | {"device": None}).to(kwargs["device"])


@contextmanager
def switched_on():
    """Yield the device. It cannot be undone, so enter this in a process of its own."""
    module = backend_registration._DummyBackendModule()
    module.get_amp_supported_dtype = lambda: [torch.bfloat16, torch.float16]
    module.get_rng_state, module.set_rng_state = lambda *_: torch.zeros(1), lambda *_: None
    module.device = nullcontext
    backend_registration._setup_privateuseone_for_python_backend(NAME, backend_module=module)
    torch.__future__.set_swap_module_params_on_conversion(True)  # which keeps weights tied, as moving to CUDA does
    torch.autograd.set_multithreading_enabled(False)
    with Factories(), FromHost(), sdpa_kernel(SDPBackend.MATH):
        yield torch.device(NAME, 0)


def run_script(script, argv):
    seed_step, announce = rawloop.seed_step, cache(lambda step: print("a step begins"))  # a step may seed several times
    rawloop.seed_step = lambda *args: (announce(args[1]), seed_step(*args))
    rawloop.distributed._pick_device = lambda *_: torch.device(NAME, 0)
    sys.argv = [str(script), *argv]
    with switched_on():
        runpy.run_path(str(script), run_name="__main__")
