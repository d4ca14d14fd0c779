"""For recipes copied from 0.1. The samples now live in `rawloop.samples`."""
