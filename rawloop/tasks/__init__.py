"""Plain functions for one objective each: encoding, the summed loss and metrics. No loops."""
