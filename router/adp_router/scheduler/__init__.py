"""The one holder of all that placing depends on: pools, their queues, and limits on tenants and retries."""
