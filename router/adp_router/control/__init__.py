"""What an operator does to a running fleet: changes of its endpoints, and calls to all of its engines."""
