"""The columns of a table of load, which has a row for each rank."""

LOAD_NAMES = ("active_requests", "active_tokens", "queued_prefill_tokens", "context_tokens")
REQUESTS, TOKENS, QUEUED, CONTEXT = range(len(LOAD_NAMES))
