"""Latent classes of cells, and the embedding in which donors mix."""
