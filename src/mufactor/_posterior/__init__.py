"""Scores and random effects, given the parameters."""
