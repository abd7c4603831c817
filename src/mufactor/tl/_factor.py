from __future__ import annotations

import inspect
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd

from .._model.estimator import FactorModel
from .._model.gene_sets import as_pairs, as_sets
from .._model.inputs import Aligned
from .._model.schema import Metadata
from .._model.structure import IdentificationWarning
from .._scverse import reading, writing
from .._scverse.container import Container, Data
from .._scverse.keys import Keys
from .._scverse.preprocessing import target_sums


def factor(
    data: Data,
    n_factors: int | None = None,
    *,
    donor_key: str | None = None,
    sample_key: str | None = None,
    modalities: str | Iterable[str] | None = None,
    layer: str | Mapping[str, str | None] | None = None,
    mask_var: str | np.ndarray | Mapping[str, Any] | None = reading.HIGHLY_VARIABLE,
    likelihood: Any = "auto",
    size_factor_key: str | bool | Mapping[str, str | bool | None] | None = None,
    covariates: str | Mapping[str, str] | None = None,
    latent_covariates: str | None = None,
    n_donor_factors: int = 0,
    programs: Mapping[str, Iterable[str]] | pd.DataFrame | None = None,
    residual_links: Iterable[tuple[str, str]] | None = None,
    gene_symbols: str | None = None,
    noise: str = "feature",
    rotation: str | None = "varimax",
    moderate: bool | float = True,
    tol: float | None = None,
    max_iter: int = 1000,
    progress: bool = True,
    key_added: str = "factor",
    rng: int | np.random.Generator | None = 0,
    copy: bool = False,
) -> Data | None:
    """Fit factors that the modalities share, with random effects of donors.

    Parameters
    ----------
    data
        An AnnData or MuData, in memory, backed, or holding Dask arrays.
    n_factors
        Number of factors, not counting `programs`. By default 10, or the most that the data can identify.
    donor_key
        The `obs` column of donors, in `data.obs` or in the modalities.
    sample_key
        The `obs` column of samples within donors. The same label in two donors means two samples.
    modalities
        The modalities to use. By default, all that have a matrix.
    layer
        A layer to use instead of `.X`, or one for each modality.
    mask_var
        A boolean `var` column, one for each modality, or `None` for all features.
        By default `highly_variable`, in the modalities that have it.
    likelihood
        `"gaussian"`, `"student_t"`, `"poisson"`, `"negative_binomial"`, `"bernoulli"` or a :class:`~mufactor.Censored`,
        or one for each modality. `"auto"` takes 0/1 as Bernoulli, counts as negative binomial,
        and the rest as Gaussian.
    size_factor_key
        An `obs` column of size factors for counts and binary data, one for each modality, or `False` for none.
        By default, each cell's total before masking, or a geometric mean in a small dense panel.
    covariates
        A formula such as `"~ batch + pct_mito"` for effects on the features, or one for each modality.
    latent_covariates
        A formula for effects on the factors.
    n_donor_factors
        Number of factors that vary between donors only.
    programs
        Factors that load only on given features: `{name: features}`, or decoupler's table, whose weights are ignored.
    residual_links
        Pairs of Gaussian features whose residuals may correlate. Write `"rna:CD4"` where a name is ambiguous.
    gene_symbols
        The `var` column that the names in `programs` and `residual_links` come from.
    noise
        Whether each `"feature"` or each `"modality"` has its own ψ, or one is `"shared"`.
    rotation
        `"varimax"`, `"promax"`, or `None` for principal axes.
    moderate
        Whether to shrink the variances that few donors determine poorly. `False` gives maximum likelihood.
    tol, max_iter, progress
        As in :class:`~mufactor.FactorModel`.
    key_added
        Replaces `factor` in the name of every slot.
    rng
        Seed of the starting values.
    copy
        Whether to return a copy instead of writing to `data`.

    Returns
    -------
    `None`, or the copy. It writes these slots, and clears all results of an earlier fit under the same key:

    - `obsm["X_factor"]`, `obsm["factor_variance"]`: the scores' posterior means and variances;
    - `obsm["X_factor_scaled"]`: scores weighted by the factors' strength, for neighbours and UMAP;
    - `varm["factor_loadings"]`, `varm["factor_donor_effects"]`;
    - `var["factor_psi"]`, `var["factor_donor_var"]`, `var["factor_mean"]`, `var["factor_used"]`;
    - `uns["factor"]`: the model.

    :doc:`/storage` lists every slot.

    Examples
    --------
    >>> import mufactor as mf
    >>> mdata = mf.datasets.simulate(n_cells=600, n_factors=3)
    >>> mf.tl.factor(mdata, 3, donor_key="donor")
    >>> mdata.obsm["X_factor"].shape
    (600, 3)
    """
    options = {name: value for name, value in locals().items() if name not in ("data", "key_added", "copy")}
    keys = Keys(key_added)
    writing.check_writable(data, copy)
    model, inputs, metadata, arguments = prepare(data, **options)
    with refusing_excess_factors():
        posterior = model._fit(inputs, metadata)
    arguments["target_sums"] = target_sums(inputs)
    positions = {name: np.r_[own] for name, own in model.modalities_.items()}
    target = data.copy() if copy else data
    writing.write_fit(target, Container(data).cells, keys, model, posterior, arguments, positions)
    return target if copy else None


def prepare(
    data: Data, n_factors: int | None = None, **given: Any
) -> tuple[FactorModel, dict[str, Aligned], Metadata, dict[str, Any]]:
    """Turn `factor`'s arguments into an unfitted model, its input, and a record of where that came from."""
    bound = inspect.signature(factor).bind(data, n_factors, **given)
    bound.apply_defaults()
    options, container = bound.arguments, Container(data)
    layers = reading.choose_modalities(container, options["modalities"], options["layer"])
    names = list(layers)
    masks = reading.read_masks(container, names, options["mask_var"])
    inputs = {name: reading.read_modality(container, name, layers[name], mask=masks[name]) for name in names}
    programs, links = options["programs"], options["residual_links"]
    if options["gene_symbols"] is not None:
        programs, links = reading.resolve_symbols(container, names, options["gene_symbols"], programs, links)
    model = FactorModel(n_factors, random_state=options["rng"])
    model.set_params(**{name: options[name] for name in model.get_params() if name in options})
    model.set_params(
        likelihood=reading.resolve_limits(container, names, options["likelihood"]),
        covariates=reading.only_for(container, names, options["covariates"]),
        programs=as_sets(programs) or None,
        residual_links=as_pairs(links) or None,
    )
    arguments = {
        "donor_key": options["donor_key"],
        "sample_key": options["sample_key"],
        "modalities": {name: name for name in names},
        "layer": layers,
        "size_factor_key": reading.only_for(container, names, options["size_factor_key"]),
    }
    return (
        model,
        inputs,
        reading.read_metadata(container, arguments["modalities"], arguments, model.get_params()),
        arguments,
    )


@contextmanager
def refusing_excess_factors() -> Iterator[None]:
    """Make an error of what the estimator only warns about."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", IdentificationWarning)
        try:
            yield
        except IdentificationWarning as excess:
            raise ValueError(str(excess)) from None
