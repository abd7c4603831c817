"""The only code that knows the slots of AnnData and MuData."""
