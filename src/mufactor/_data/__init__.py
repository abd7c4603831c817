"""Matrices as aligned blocks of cells, wherever they are kept."""
