"""LOMO (low-memory optimization): each weight is updated inside the backward pass, so no gradient is stored."""
