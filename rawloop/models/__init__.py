"""Stock models: loading them, LoRA, merging, probes, and running them up to their head. It reads no flags."""
