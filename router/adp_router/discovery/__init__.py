"""Finds the endpoints of a pool: pods by their labels or their InferencePool, or the addresses of a DNS name."""
