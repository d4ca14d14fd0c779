"""The sampler, its paged cache and graphs, and generation through transformers."""
