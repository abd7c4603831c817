"""Size factors: how deeply each cell was sequenced, on the scale of the fitted data."""

from .absent import Expectations
from .depth import FEWEST_COUNTS, METHODS, SURELY_ITEMS, Depth, binary_data_have_depth

__all__ = ["FEWEST_COUNTS", "METHODS", "SURELY_ITEMS", "Depth", "Expectations", "binary_data_have_depth"]
