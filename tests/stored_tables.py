"""The tables that a stored fit gives. Each file in `data/` holds them as the release that wrote it gave them."""

import numpy as np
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


def rich_fit():
    """A small fit that uses every part of the format."""
    families = {"rna": "negative_binomial", "peaks": "bernoulli", "protein": "student_t"}
    sizes = {"rna": 12, "peaks": 8, "protein": 5, "plasma": 4, "adt": 4}
    mdata = mf.datasets.simulate(
        240,
        sizes,
        n_factors=2,
        n_donors=6,
        samples_per_donor=2,
        likelihood=families,
        mean_count=1,
        missing=0.1,
        loading_sd=1,
    )
    mdata["plasma"].X = np.maximum(mdata["plasma"].X, -1)
    mdata.obs["age"] = np.repeat([30.0, 41, 52, 35, 66, 58], 40)
    mf.tl.factor(
        mdata,
        1,
        donor_key="donor",
        sample_key="sample",
        likelihood={"protein": "student_t", "plasma": mf.Censored(lower=-1)},
        covariates={"rna": "~ scale(age)"},
        latent_covariates="~ condition",
        n_donor_factors=1,
        programs={"a/b": ["rna1", "rna3", "rna5", "adt1", "adt3"]},
        residual_links=[("adt2", "adt4")],
    )
    return mdata


def leaves(group, path=()):
    """Yield the path and value of each field of a record."""
    for name, value in group.items():
        if isinstance(value, dict):
            yield from leaves(value, (*path, name))
        else:
            yield (*path, name), value
