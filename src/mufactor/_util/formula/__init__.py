"""Formulas. formulaic expands the terms and codes the levels. We compute the values, so that no formula runs code."""

from .encoding import Encoder, ModelMatrix, empty_cell, tidy_table
from .slips import check_codes, check_spelling
from .syntax import columns_of, parse, quoted

__all__ = [
    "Encoder",
    "ModelMatrix",
    "check_codes",
    "check_spelling",
    "columns_of",
    "empty_cell",
    "parse",
    "quoted",
    "tidy_table",
]
