"""The sentences at the top of the status page: what is wrong, what is slow, and why."""
