"""Write the tables that `fit.R` fits. They are drawn with NumPy alone, so they owe nothing to mufactor."""

from pathlib import Path

import numpy as np
import pandas as pd

FOLDER = Path(__file__).parent


def independent_cells(rng, n_cells=350):
    """Three correlated factors of three features each. The residuals of x7 and x8 correlate."""
    loadings = np.zeros((9, 3))
    loadings[0:3, 0] = [1.3, 1.0, 0.9]
    loadings[3:6, 1] = [0.8, 1.1, 0.7]
    loadings[6:9, 2] = [0.7, 0.6, 0.8]
    factor_correlation = [[1.0, 0.4, 0.3], [0.4, 1.0, 0.5], [0.3, 0.5, 1.0]]
    noise_covariance = np.diag([0.6, 0.9, 0.5, 0.4, 0.8, 0.6, 0.7, 0.9, 0.8])
    noise_covariance[6, 7] = noise_covariance[7, 6] = 0.25

    scores = rng.multivariate_normal(np.zeros(3), factor_correlation, n_cells, method="cholesky")
    noise = rng.multivariate_normal(np.zeros(9), noise_covariance, n_cells, method="cholesky")
    values = rng.normal(3, 1, 9) + scores @ loadings.T + noise
    return pd.DataFrame(values, columns=[f"x{number}" for number in range(1, 10)])


def cells_of_donors(rng, n_donors=60):
    """Two factors, in donors (`cluster`) of 4 to 12 cells. x1 is a covariate of cells, and w1 one of donors."""
    loadings = np.array([[1.2, 0.0], [0.9, 0.2], [1.0, -0.3], [0.3, 0.8], [0.0, 1.1], [0.4, 0.7]])
    noise_sd = np.array([0.7, 0.9, 0.6, 0.8, 0.7, 1.0])
    donor = np.repeat(np.arange(n_donors), rng.integers(4, 13, n_donors))
    n_cells = len(donor)

    of_cells = rng.normal(size=n_cells)
    of_donors = rng.normal(size=n_donors)[donor]
    scores = rng.normal(size=(n_cells, 2)) + rng.normal(0, 0.7, (n_donors, 2))[donor]
    scores[:, 0] += 0.5 * of_cells + 0.4 * of_donors
    offsets = rng.normal(0, 0.6, (n_donors, 6))[donor]
    values = rng.normal(3, 1, 6) + scores @ loadings.T + offsets + rng.normal(0, noise_sd, (n_cells, 6))

    table = pd.DataFrame(values, columns=[f"y{number}" for number in range(1, 7)])
    return table.assign(x1=of_cells, w1=of_donors, cluster=donor + 1)


def write(table, name):
    table.to_csv(FOLDER / name, index=False, float_format="%.3f", na_rep="NA")


def main():
    rng = np.random.default_rng(0)
    write(independent_cells(rng), "cells.csv")
    complete = cells_of_donors(rng)
    write(complete, "donors.csv")

    complete = complete.drop(columns=["x1", "w1"])
    without_modality = complete.copy()
    without_modality.loc[rng.random(len(complete)) < 0.3, ["y4", "y5", "y6"]] = np.nan
    write(without_modality, "missing_modality.csv")

    with_gaps = complete.copy()
    for feature in complete.columns.drop("cluster"):
        with_gaps.loc[rng.random(len(complete)) < 0.15, feature] = np.nan
    write(with_gaps, "missing_entries.csv")


if __name__ == "__main__":
    main()
