"""The reader of format 1, which mufactor 0.1.0 wrote. It makes a record of format 2.

It is frozen: it spells out every name and shape itself, and imports nothing of the model, whose classes may change.
"""

from .record import RETIRED_ENTRIES, upgrade

__all__ = ["RETIRED_ENTRIES", "upgrade"]
