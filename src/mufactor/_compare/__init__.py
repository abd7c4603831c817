"""Comparisons of conditions, with donors as the replicates."""
