"""Statistics on a fitted model: arrays in, tables out."""
