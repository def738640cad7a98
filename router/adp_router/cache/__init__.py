"""What ranks hold: scopes, block keys, and the tables that remember them."""
