from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from .._fit.fitting import fit_identified
from .._model.options import Options
from .._prepare.preparation import learn_preparations
from .._scverse.container import Container, Data
from .._scverse.request import FEATURE_TYPES, HIGHLY_VARIABLE, Selection, read_request
from .._scverse.slots import CellResults
from .._scverse.transaction import copied
from .._scverse.writing import check_room, stage_fit
from .._store.keys import Keys


def factor(
    data: Data,
    n_factors: int | None = None,
    *,
    donor_key: str | None = None,
    sample_key: str | None = None,
    modalities: str | Iterable[str] | None = None,
    assay_key: str | None = FEATURE_TYPES,
    layer: str | Mapping[str, str | None] | None = None,
    use_raw: bool | Mapping[str, bool] = False,
    mask_var: str | np.ndarray | pd.Series | Mapping[str, Any] | None = HIGHLY_VARIABLE,
    likelihood: Any = "auto",
    size_factor_key: str | bool | Mapping[str, str | bool | None] | None = None,
    covariates: str | Mapping[str, str] | None = None,
    latent_covariates: str | None = None,
    n_donor_factors: int = 0,
    programs: Mapping[str, Iterable[str]] | pd.DataFrame | None = None,
    soft_programs: bool = False,
    nonnegative: bool = False,
    residual_links: Iterable[tuple[str, str]] | None = None,
    gene_symbols: str | None = None,
    noise: str = "feature",
    rotation: str | None = "sparse",
    moderate: bool | float = True,
    tol: float | None = None,
    max_iter: int = 1000,
    check_values: bool = True,
    progress: bool = True,
    key_added: str = "factor",
    rng: int | np.random.Generator | None = 0,
    copy: bool = False,
) -> Data | None:
    """Fit factors that the modalities share, with random effects of donors.

    Parameters
    ----------
    data
        An AnnData or MuData, in memory, backed, read lazily, or holding Dask arrays.
    n_factors
        Number of factors, not counting `programs`. By default as many as the data support, from 1 to 50:
        see :doc:`/number_of_factors`.
    donor_key
        The `obs` column of donors, in `data.obs` or in the modalities.
    sample_key
        The `obs` column of samples within donors. The same label in two donors means two samples.
    modalities
        The modalities to use. By default, all that have a matrix.
    assay_key
        The `var` column that says which assay each feature is from. Where one matrix holds several, each is a modality
        of the model, under that name. By default `feature_types`, where there is one. `None` keeps a matrix whole.
    layer
        A layer to use instead of `.X`, or one for each modality.
    use_raw
        Whether to read `.raw` in the modalities that have one, or a flag for each. The features of `var` are found in
        it by name, and its other features count only towards the size factors.
    mask_var
        A boolean `var` column or Series, one for each modality, or `None` for all features.
        By default `highly_variable`, in the modalities that have it.
    likelihood
        `"gaussian"`, `"student_t"`, `"poisson"`, `"negative_binomial"`, `"bernoulli"`, `"cloglog"` or a
        :class:`~mufactor.Censored`, or one for each modality. `"auto"` takes counts as negative binomial, 0/1 as
        `"cloglog"` or Bernoulli, and the rest as Gaussian. It refuses values that could be of two kinds: see
        :doc:`/inputs`.
    size_factor_key
        An `obs` column of size factors for counts and binary data, one for each modality, or `False` for none.
        By default, each cell's total before masking, weighted so that no few features decide it, or a geometric mean
        in a small dense panel. Bernoulli modalities of up to 250 features get none.
    covariates
        A formula such as `"~ batch + pct_mito"` for effects on the features, or one for each modality.
    latent_covariates
        A formula for effects on the factors.
    n_donor_factors
        Number of factors that vary between donors only.
    programs
        Factors that load only on given features: `{name: features}`, or decoupler's table. Of weights, only the signs
        are used. See :doc:`/programs`.
    soft_programs
        Whether a program may add and drop features. :func:`~mufactor.get.programs` says which.
    nonnegative
        Whether to keep all the factors' loadings at zero or above. `rotation` then has no effect on them.
    residual_links
        Pairs of Gaussian features whose residuals may correlate. Write `"rna:CD4"` where a name is ambiguous.
    gene_symbols
        The `var` column that the names in `programs` and `residual_links` come from.
    noise
        Whether each `"feature"` or each `"modality"` has its own ψ, or one is `"shared"`.
    rotation
        `"sparse"` for correlated factors with the simplest loadings, `"varimax"` for uncorrelated ones, `"promax"`, or
        `None` for principal axes.
    moderate
        Whether to shrink the loadings and the variances that the data determine poorly, and to calibrate the scores.
        `False` gives maximum likelihood.
    tol, max_iter, check_values, progress
        As in :class:`~mufactor.FactorModel`.
    key_added
        Replaces `factor` in the name of every slot. It is refused if anything else already has one of those names.
    rng
        Seed of the sample of cells that starts a large fit of counts. Other fits draw nothing.
    copy
        Whether to return a copy instead of writing to `data`.

    Returns
    -------
    `None`, or the copy. It writes these slots, and clears all results of an earlier fit under the same key:

    - `obsm["X_factor"]`, `obsm["factor_variance"]`: the scores' posterior means and variances;
    - `obsm["X_factor_scaled"]`: scores weighted by the factors' strength, for neighbours and UMAP;
    - `varm["factor_loadings"]`, `varm["factor_sign_probability"]`, `varm["factor_donor_effects"]`;
    - `var["factor_psi"]`, `var["factor_donor_var"]`, `var["factor_mean"]`, `var["factor_used"]`;
    - `uns["factor"]`: the model. Its `"supported"` marks the factors that are above the noise, and its `"rare"` those
      that few cells hold.

    :doc:`/storage` lists every slot.

    Examples
    --------
    >>> import mufactor as mf
    >>> mdata = mf.datasets.simulate(n_cells=600, n_factors=3)
    >>> mf.tl.factor(mdata, 3, donor_key="donor")
    >>> mdata.obsm["X_factor"].shape
    (600, 3)
    """
    selection = Selection(
        donor_key=donor_key,
        sample_key=sample_key,
        modalities=modalities,
        assay_key=assay_key,
        layer=layer,
        use_raw=use_raw,
        mask_var=mask_var,
        size_factor_key=size_factor_key,
        gene_symbols=gene_symbols,
    )
    options = Options(
        n_factors=n_factors,
        likelihood=likelihood,
        covariates=covariates,
        latent_covariates=latent_covariates,
        n_donor_factors=n_donor_factors,
        programs=programs,
        soft_programs=soft_programs,
        nonnegative=nonnegative,
        residual_links=residual_links,
        noise=noise,
        rotation=rotation,
        moderate=moderate,
        tol=tol,
        max_iter=max_iter,
        check_values=check_values,
        progress=progress,
        rng=rng,
    )
    keys = Keys(key_added)
    container = copied(Container(data)) if copy else Container(data)
    request = read_request(container, selection, options)
    check_room(container, keys, request.origin.modalities.values())

    fit, posterior = fit_identified(request.observations, request.options)

    preparations = learn_preparations(fit.schema, request.observations.modalities, posterior.problem)
    cells = CellResults.of(fit, posterior)
    stage_fit(container, keys, request, fit, posterior, cells, preparations=preparations, is_projection=False).commit()
    return container.data if copy else None
