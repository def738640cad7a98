"""The owner: the one place that holds ranks, mirrors, leases and the queue, and the messages that reach it."""
