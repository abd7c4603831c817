"""Small multi-omics cohorts beside MOFA+: hidden values, hidden assays, and known drivers of leukaemia."""

from __future__ import annotations

import contextlib
import io
import tempfile
import warnings
from collections.abc import Callable, Iterator

import mudata
import numpy as np
import pandas as pd
from anndata import AnnData
from common import SHARED, print_table
from mudata import MuData
from scipy import special
from sklearn.linear_model import RidgeCV
from sklearn.metrics import roc_auc_score

import mufactor as mf

VIEWS = {
    "miniacc": ("rna", "cnv", "protein", "mirna"),
    "cll": ("drugs", "mutations", "protein"),
    "tcga_breast": ("mrna", "mirna", "protein"),
}
FACTORS = (10, 25)
HIDDEN_SHARE = 0.2
N_FOLDS = 5
LEAST_PREVALENCE = 0.1
"""Of a view's features. The rest hardly vary, and neither method fits them."""

Views = dict[str, pd.DataFrame]
Method = Callable[[Views], Views]


def read(name: str) -> Views:
    """Give each view a row for every patient, and keep the features that vary."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # Some feature names occur in several views.
        mdata = mudata.read(SHARED / "data" / f"{name}.h5mu")
    views = {}
    for view in VIEWS[name]:
        values = mdata[view].to_df().astype(float).add_prefix(f"{view}_")
        is_above_floor = (values > values.min()).sum() >= LEAST_PREVALENCE * values.count()
        is_measured = values.count() >= 0.75 * values.count().max()
        views[view] = values.loc[:, is_above_floor & is_measured].reindex(mdata.obs_names)
    return views


def container(views: Views) -> MuData:
    return MuData({view: AnnData(values.dropna(how="all")) for view, values in views.items()})


def families(views: Views) -> dict[str, str]:
    return {view: "bernoulli" if view == "mutations" else "gaussian" for view in views}


def fit_ours(views: Views, n_factors: int | None) -> MuData:
    mdata = container(views)
    mf.tl.factor(mdata, n_factors, likelihood=families(views), progress=False)
    return mdata


def fit_mofa(views: Views, n_factors: int) -> MuData:
    import muon

    mdata = container(views)
    likelihoods = list(families(views).values())
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        outfile = f"{folder}/fit.hdf5"
        muon.tl.mofa(
            mdata, n_factors=n_factors, likelihoods=likelihoods, use_obs="union", use_var=None, outfile=outfile
        )
    return mdata


def ours(n_factors: int | None) -> Method:
    def predict(views: Views) -> Views:
        mdata = fit_ours(views, n_factors)
        return {view: mf.tl.impute(mdata, view).to_df().reindex_like(values) for view, values in views.items()}

    return predict


def mofa(n_factors: int) -> Method:
    def predict(views: Views) -> Views:
        mdata = fit_mofa(views, n_factors)
        fitted = pd.DataFrame(mdata.obsm["X_mofa"] @ mdata.varm["LFs"].T, mdata.obs_names, mdata.var_names)
        predictions = {}
        for view, values in views.items():
            of_view = fitted.reindex_like(values)
            predictions[view] = special.expit(of_view) if view == "mutations" else of_view + values.mean()
        return predictions

    return predict


def ridge(views: Views) -> Views:
    """Predict each view from all the others, with their gaps at the mean."""
    standardised = {view: ((values - values.mean()) / values.std()).fillna(0) for view, values in views.items()}
    predictions = {}
    for view, values in views.items():
        others = pd.concat([other for name, other in standardised.items() if name != view], axis=1)
        known = values.dropna(how="all").fillna(values.mean())
        model = RidgeCV(np.geomspace(1, 1e5, 30), alpha_per_target=True).fit(others.loc[known.index], known)
        predictions[view] = pd.DataFrame(model.predict(others), values.index, values.columns)
    return predictions


def hidden_values(views: Views, seed: int = 0) -> Iterator[Views]:
    """Hide a fifth of all entries, twice."""
    rng = np.random.default_rng(seed)
    for _ in range(2):
        yield {view: values.mask(rng.random(values.shape) < HIDDEN_SHARE) for view, values in views.items()}


def hidden_assays(views: Views, seed: int = 0) -> Iterator[Views]:
    """Hide each assay once in every patient who has another. No patient loses two at a time."""
    has_view = pd.DataFrame({view: values.notna().any(axis=1) for view, values in views.items()})
    fold = np.random.default_rng(seed).permutation(len(has_view)) % N_FOLDS
    has_others = has_view.sum(axis=1) > 1
    for turn in range(N_FOLDS):
        known = {}
        for index, (view, values) in enumerate(views.items()):
            is_hidden = has_others & (fold == (turn + index) % N_FOLDS)
            known[view] = values.mask(is_hidden, axis=0)
        yield known


def r_squared(
    views: Views, trials: list[Views], predictions: list[Views], weigh_alike: bool = True
) -> dict[str, float]:
    """Compare errors with those of each feature's mean. With `weigh_alike`, in the features' standard deviations."""
    scores = {}
    for view, truth in views.items():
        errors = np.zeros(2)
        unit = truth.std() if weigh_alike else 1
        for known, predicted in zip(trials, predictions, strict=True):
            hidden = truth.where(known[view].isna())
            mean = known[view].mean()
            errors += [np.nansum(((hidden - guess) / unit) ** 2) for guess in (predicted[view].fillna(mean), mean)]
        scores[view] = 1 - errors[0] / errors[1]
    return scores


def prediction(name: str, hide: Callable[[Views], Iterator[Views]]) -> Iterator[dict]:
    views = read(name)
    trials = list(hide(views))
    methods = {"mufactor, K chosen": ours(None)}
    methods |= {f"mufactor, K = {n_factors}": ours(n_factors) for n_factors in FACTORS}
    methods |= {f"MOFA+, K = {n_factors}": mofa(n_factors) for n_factors in FACTORS}
    if hide is hidden_assays:
        methods["ridge regression"] = ridge
    for label, method in methods.items():
        yield {"method": label} | r_squared(views, trials, [method(known) for known in trials])


def drivers() -> Iterator[dict]:
    """Find how well the best single factor of drugs and mutations tells each driver's carriers."""
    views = read("cll")
    del views["protein"]
    fits = {"mufactor": (fit_ours(views, 10), "X_factor"), "MOFA+": (fit_mofa(views, 10), "X_mofa")}
    for label, (mdata, slot) in fits.items():
        scores = pd.DataFrame(mdata.obsm[slot], mdata.obs_names)
        row: dict = {"method": label}
        for driver in ("IGHV", "trisomy12"):
            carriers = views["mutations"][f"mutations_{driver}"].dropna()
            areas = [roc_auc_score(carriers, scores.loc[carriers.index, factor]) for factor in scores]
            row[driver] = max(max(areas), 1 - min(areas))
        yield row


if __name__ == "__main__":
    for name in VIEWS:
        print_table(f"{name}: R² of hidden values", prediction(name, hidden_values))
        print_table(f"{name}: R² of hidden assays", prediction(name, hidden_assays))
    print_table("cll: AUC of the best factor", drivers())
