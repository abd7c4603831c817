"""Predicts values that were not observed: by the model, and by what the measured cells show that it misses."""
