"""What is kept of requests for the operator: the audit, decisions, metrics, the log and recordings."""
