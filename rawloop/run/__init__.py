"""What stands around a recipe's loop and is written once: flags, the plan of a run, model loading and the log."""
