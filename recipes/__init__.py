"""One script for each task. Run one with torchrun, or copy it and edit it."""
