"""The bodies of a request's prefill leg and decode leg, for each engine's way to hand over its cache. No I/O."""
