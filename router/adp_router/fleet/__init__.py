"""Endpoints and their ranks: membership, roles, health, load, and what each holds of a prompt."""
