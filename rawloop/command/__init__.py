"""The `rawloop` command."""
