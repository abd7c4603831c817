"""All that is learnt from the data before a fit."""
