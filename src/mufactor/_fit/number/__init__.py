"""How many factors the data hold, and which of a fit's are above the noise."""
