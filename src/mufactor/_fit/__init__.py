"""Finding the parameters."""
