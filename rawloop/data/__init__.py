"""Files to records, and records to memory-mapped rows of tokens."""
