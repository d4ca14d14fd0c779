"""Imported last by the server that tests fork from: it does once what every recipe's process would otherwise repeat."""

import gc
import os
import re
import tempfile

import transformers

os.fsync = lambda descriptor: None  # it waits for the disk, and only a power cut could show the difference
re._MAXCACHE = 2**14  # loading a model compiles a thousand patterns, more than the cache holds
transformers.logging.disable_progress_bar()
with tempfile.TemporaryDirectory() as folder:
    config = transformers.LlamaConfig(
        hidden_size=4, intermediate_size=4, num_hidden_layers=1, num_attention_heads=1, vocab_size=4
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    transformers.AutoModelForCausalLM.from_pretrained(folder)
gc.set_threshold(20_000)
gc.freeze()  # or each child's collections would copy all of this memory
