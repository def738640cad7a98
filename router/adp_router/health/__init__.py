"""What tells on the health of ranks: checks of their endpoints, their failures, and their silence."""
