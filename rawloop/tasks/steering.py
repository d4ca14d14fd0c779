"""For recipes copied from 0.1. These now live in `rawloop.text.steering`."""

from rawloop.text.steering import HEAD_NAME, dexperts_decoding, director_decoding, director_head

__all__ = ["HEAD_NAME", "dexperts_decoding", "director_decoding", "director_head"]
