"""Endpoints and their ranks: membership, health and load."""
