"""The demo: the same chat traffic through the real router under two policies, on emulated ranks."""
