"""The admin listener: health, metrics, ranks, probes, explanations and the status page."""
