"""Time `tl.latent_classes` beside harmonypy on the same scores, and at several numbers of cells."""

from __future__ import annotations

import harmonypy
from common import print_table, timed
from mixtures import simulate_mixture

import mufactor as mf


def compare(n_cells: int) -> dict[str, float]:
    """Time both on 12 classes in 48 donors, with 20 factors."""
    mdata = simulate_mixture(n_cells=n_cells, n_classes=12, n_factors=20, n_donors=48, distance=8)
    mf.tl.factor(mdata, 20, donor_key="donor")
    ours = timed(lambda: mf.tl.latent_classes(mdata), repeats=2)
    peer = timed(lambda: harmonypy.run_harmony(mdata.obsm["X_factor_scaled"], mdata.obs, "donor", verbose=False))
    found = mdata.obsm["factor_class_probs"].shape[1]
    return {"cells": n_cells, "classes found": found, "mufactor (s)": ours, "harmonypy (s)": peer, "ratio": ours / peer}


def main() -> None:
    """Print the table."""
    print_table("Latent classes: 48 donors, 20 factors, 12 classes", [compare(n) for n in (25_000, 100_000, 200_000)])


if __name__ == "__main__":
    main()
