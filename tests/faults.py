"""Data from the model, and the same with one fault planted, each with the arguments that fit it and that mend it."""

from typing import NamedTuple

import numpy as np

import mufactor as mf

N_FACTORS = 3
FIT = {"n_factors": N_FACTORS, "donor_key": "donor", "progress": False}


class Case(NamedTuple):
    data: object
    check: str
    arguments: dict
    remedy: dict
    """What following the advice changes among the arguments."""
    named: str
    """Text that the advice must hold."""


def clean(seed, n_cells=500, n_features=(60, 20), **options):
    """Strong factors, with a batch, a plate and a depth that have no effect."""
    sizes = dict(zip(("rna", "adt"), n_features, strict=False))
    defaults = {"n_factors": N_FACTORS, "loading_sd": 1.0, "rng": seed}
    mdata = mf.datasets.simulate(n_cells, sizes, **(defaults | options))
    rng = np.random.default_rng([seed, 1])
    mdata.obs["batch"] = rng.choice(["a", "b"], n_cells)
    mdata.obs["plate"] = rng.choice(list("pqrstu"), n_cells)
    mdata.obs["seq_depth"] = np.exp(rng.normal(8, 0.4, n_cells))
    return mdata


def single(seed=0, n_cells=500, n_features=30, **options):
    """The same as an AnnData, without a column of depth."""
    mdata = clean(seed, n_cells, (n_features,), **options)
    adata = mdata["rna"].copy()
    adata.obs = adata.obs.join(mdata.obs[["donor", "sample", "condition", "batch"]])
    return adata


def without(mdata, names):
    """Make a `mask_var` that leaves features out."""
    return {"mask_var": {name: ~modality.var_names.isin(names) for name, modality in mdata.mod.items()}}


def too_few_factors(seed, rng):
    return Case(clean(seed), "dimension", arguments={"n_factors": 2}, remedy={"n_factors": 3}, named="`n_factors=3`")


def correlated_pair(seed, rng):
    mdata = clean(seed)
    shared = 0.8 * rng.standard_normal(500)
    mdata["rna"].X[:, 0] += shared
    mdata["adt"].X[:, 1] += shared
    links = [("adt2", "rna1")]
    return Case(
        mdata, "local_dependence", arguments={}, remedy={"residual_links": links}, named=f"`residual_links={links}`"
    )


def heavy_tails(seed, rng):
    remedy = {"likelihood": {"rna": "student_t"}}
    mdata = clean(seed, **remedy)
    return Case(mdata, "distribution", arguments={}, remedy=remedy, named="`likelihood={'rna': 'student_t'}`")


def growing_variance(seed, rng):
    mdata = clean(seed)
    mdata["rna"].layers["log"] = mdata["rna"].X.copy()
    mdata["rna"].X = np.exp(0.25 * mdata["rna"].X)
    return Case(mdata, "mean_variance", arguments={}, remedy={"layer": {"rna": "log"}}, named="logarithm")


def counts_as_gaussian(seed, rng):
    mdata = clean(seed, likelihood={"rna": "negative_binomial"}, mean_count={"rna": 5}, loading_sd=0.6)
    return Case(
        mdata,
        "mean_variance",
        arguments={"likelihood": "gaussian"},
        remedy={"likelihood": {"rna": "negative_binomial"}},
        named="`likelihood={'rna': 'negative_binomial'}`",
    )


def depth_factor(seed, rng):
    mdata = clean(seed)
    mdata["rna"].X += np.outer(np.log(mdata.obs["seq_depth"]) - 8, rng.uniform(0.5, 2, 60))
    remedy = {"covariates": "~ np.log(seq_depth)"}
    return Case(mdata, "depth", arguments={"n_factors": 4}, remedy=remedy, named='covariates="~ np.log(seq_depth)"')


def shifted_by_batch(mdata, rng, n_factors=N_FACTORS):
    mdata["rna"].X += np.outer(mdata.obs["batch"] == "a", rng.normal(0, 0.6, 60))
    return Case(
        mdata,
        "unit_dependence",
        arguments={"n_factors": n_factors},
        remedy={"covariates": "~ batch"},
        named='covariates="~ batch"',
    )


def batch_of_cells(seed, rng):
    return shifted_by_batch(clean(seed), rng)


def batch_in_a_factor(seed, rng):
    return shifted_by_batch(clean(seed), rng, n_factors=4)


def batch_of_donors(seed, rng):
    mdata = clean(seed)
    mdata.obs["batch"] = np.where(mdata.obs["donor"].cat.codes < 4, "a", "b")
    return shifted_by_batch(mdata, rng)


def group_loadings(seed, rng):
    mdata = clean(seed)
    changed = [0, 1, 2, 3]
    treated = (mdata.obs["condition"] == "treated").to_numpy()
    common = mdata.obsm["true_scores"] @ mdata["rna"].varm["true_loadings"][changed].T
    mdata["rna"].X[:, changed] -= treated[:, None] * common
    remedy = without(mdata, mdata["rna"].var_names[changed])
    return Case(mdata, "invariance", arguments={}, remedy=remedy, named="`mask_var`")


def two_indicators(seed, rng):
    mdata = clean(seed)
    mdata["rna"].X[:, :2] = 1.5 * rng.standard_normal((500, 1)) + rng.standard_normal((500, 2))
    remedy = {"n_factors": 3, "residual_links": [("rna1", "rna2")]}
    return Case(mdata, "identification", arguments={"n_factors": 4}, remedy=remedy, named="`residual_links`")


def weak_scores(seed, rng):
    mdata = clean(seed, n_features=(200, 20), loading_sd=0.35)
    few_features = without(mdata, mdata["rna"].var_names[12:])
    return Case(mdata, "score_certainty", arguments=few_features, remedy={"mask_var": None}, named="`mask_var`")


FAULTS = {
    fault.__name__: fault
    for fault in (
        too_few_factors,
        correlated_pair,
        heavy_tails,
        growing_variance,
        counts_as_gaussian,
        depth_factor,
        batch_of_cells,
        batch_in_a_factor,
        batch_of_donors,
        group_loadings,
        two_indicators,
        weak_scores,
    )
}


def plant(name, seed):
    return FAULTS[name](seed, np.random.default_rng([seed, 2]))


def fitted(data, *arguments):
    """Fit with these changes to the usual arguments."""
    merged = dict(FIT)
    for changes in arguments:
        merged.update(changes)
    mf.tl.factor(data, **merged)
    return data


def diagnosed(data, *arguments, **options):
    return mf.tl.diagnose(fitted(data, *arguments), **options)
