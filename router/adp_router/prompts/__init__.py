"""From an API body to the tokens that the engine will see."""
