"""Replays traffic through the router's own dispatch and policies, against modelled ranks."""
