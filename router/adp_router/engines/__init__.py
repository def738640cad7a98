"""What differs between engines, and the KV event streams that they publish."""
