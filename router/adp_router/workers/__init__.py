"""Frontends in processes of their own, around the one owner."""
