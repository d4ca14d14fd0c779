"""Build the user's own object from an import path and arguments."""

import importlib
import inspect
import os
import sys
from collections.abc import Mapping
from typing import Any

from rawloop.errors import UsageError


def build(spec: Mapping[str, Any], flag: str, **offered: Any) -> Any:
    """Call `spec["target"]`, such as "my_data.Pairs", with the other entries and whichever of `offered` it names."""
    arguments = dict(spec)
    target = arguments.pop("target", None) or arguments.pop("_target_", None)
    if not isinstance(target, str) or "." not in target.replace(":", ".").strip("."):
        raise UsageError(f"--{flag} needs a target, such as `target: my_module.MyClass`, beside its arguments.")
    module, _, name = target.replace(":", ".").rpartition(".")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        factory = getattr(importlib.import_module(module), name)
        signature = inspect.signature(factory)
        arguments = {key: value for key, value in offered.items() if key in signature.parameters} | arguments
        signature.bind(**arguments)
    except (ImportError, AttributeError, TypeError) as error:
        raise UsageError(f"--{flag}: cannot call {target}: {error}") from None
    return factory(**arguments)
