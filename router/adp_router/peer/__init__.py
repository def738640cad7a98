"""Both ends of what a front and its sidecars say to each other, apart from the probe."""
