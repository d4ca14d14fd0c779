"""Run a script, then print the most GPU memory that its tensors took: python gpu_peak.py SCRIPT [arguments]"""

import runpy
import sys

import torch

del sys.argv[0]
try:
    runpy.run_path(sys.argv[0], run_name="__main__")
finally:
    print("peak GPU bytes:", torch.cuda.max_memory_allocated())
