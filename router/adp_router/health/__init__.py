"""What tells on the health of ranks: checks of their endpoints, and the outcomes of their requests."""
