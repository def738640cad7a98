"""Asking ranks what they hold: the two wire formats, the parallel client and the stream's server side."""
