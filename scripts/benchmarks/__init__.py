"""The benchmarks behind scripts/bench. docs/results.md has the figures."""
