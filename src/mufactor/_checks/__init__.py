"""Whether a fit describes its data, and how far it can be trusted."""
