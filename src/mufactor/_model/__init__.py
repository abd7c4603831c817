"""What the model is, with no algorithm."""
