"""The admin listener: its routes, the metrics of the router's present state, and the status page."""
