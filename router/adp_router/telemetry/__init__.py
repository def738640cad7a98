"""What a process tells of itself: metrics, logs, spans, failed background tasks, and its own shortages."""
