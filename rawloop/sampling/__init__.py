"""The sampler, its caches of keys, and generation through transformers."""
