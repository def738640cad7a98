"""Each engine's way from a Messages or Responses request to a chat request."""
