"""The checks of `tl.diagnose`. Each yields findings, and the worst of them stands for the check."""
