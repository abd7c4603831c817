"""Fixes what the likelihood leaves open: the rotation, order and signs of the factors."""

from .canonical import OBLIQUE_ROTATIONS, order_and_signs, rotated_basis

__all__ = ["OBLIQUE_ROTATIONS", "order_and_signs", "rotated_basis"]
