"""The engine for Gaussian modalities that each cell has whole or not at all."""
