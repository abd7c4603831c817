"""The tables that a stored fit gives. Each file in `data/` holds them as the release that wrote it gave them."""

import pandas as pd

import mufactor as mf


def tables_of(data):
    """Call every getter, and the tools that read the model, the scores or the matrices. `data` is left alone."""
    data = data.copy()
    model = mf.get.model(data)
    modality = next(iter(model.modalities_))
    replicates = {} if len(model.donors_) else {"donor_key": "donor"}
    imputed = mf.tl.impute(data, modality, keep_observed=False)
    tables = {
        "scores": mf.get.scores(data),
        "loadings": mf.get.loadings(data),
        "raw_loadings": mf.get.loadings(data, standardized=False),
        "coefficients": mf.get.coefficients(data),
        "variance_explained": mf.get.variance_explained(data, by="feature"),
        "residuals": mf.get.residuals(data, kind="response"),
        "imputed": imputed.to_df(),
        "imputed_variance": imputed.to_df("variance"),
        "associations": mf.tl.associate(data, "~ condition", **replicates),
        "donor_effects": pd.DataFrame(model.donor_effects_),
    }
    if len(model.donors_):
        tables["donor_scores"] = mf.get.donor_scores(data)
        tables["donor_score_variances"] = mf.get.donor_scores(data, variance=True)
    return {name: table.select_dtypes("number").to_numpy(dtype=float) for name, table in tables.items()}
