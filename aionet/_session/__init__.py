"""Frames, queues and acknowledgements. It does no I/O."""
