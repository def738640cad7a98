"""Watches ranks: what their endpoints tell when they are checked, their failures, and their silence."""
