"""Simulated data with known truth, and real data."""

from ._bmmc_cite import bmmc_cite
from ._glioblastoma import glioblastoma
from ._simulate import simulate
from ._tcga_breast import tcga_breast

__all__ = ["bmmc_cite", "glioblastoma", "simulate", "tcga_breast"]
