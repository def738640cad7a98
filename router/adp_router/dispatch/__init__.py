"""Waiting, placing and leases. No I/O: the time and randomness are arguments."""
