"""The stored format: what is written, and how every released version is read."""
