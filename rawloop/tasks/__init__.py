"""Only for recipes copied from rawloop 0.1: their names, as thin adapters. Nothing else in rawloop imports this."""
