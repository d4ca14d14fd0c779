"""Watch which operations torch runs."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class Watch(TorchDispatchMode):
    """Records each operation and the size of the largest tensor made."""

    def __init__(self):
        super().__init__()
        self.largest, self.operations = 0, set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        self.operations.add(str(operation))
        is_new = not any(output.alias_info for output in operation._schema.returns)  # neither a view nor in place
        self.largest = max(self.largest, result.numel() if is_new and isinstance(result, torch.Tensor) else 0)
        return result
