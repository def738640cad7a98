"""Programs that make the figures and the picture of the manual. Each page gives its command."""
