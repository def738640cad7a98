"""LMCache's coordinator protocols, served from the chunk directory."""
