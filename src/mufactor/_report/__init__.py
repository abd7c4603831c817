"""One HTML file about a fit. Each section is a list of figures, tables and notes, which the template lays out."""

from .write import report

__all__ = ["report"]
