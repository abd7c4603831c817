"""The engine for every family, and for scattered missing values."""
