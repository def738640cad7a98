"""HTTP workers in processes of their own, around the one scheduler."""
