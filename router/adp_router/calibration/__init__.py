"""Times a live replica, and writes the fleet file that models it."""
