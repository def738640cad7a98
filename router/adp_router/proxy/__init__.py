"""The public listener and the relay to engines."""
