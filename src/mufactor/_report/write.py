"""Lay the sections out with the template, and write the file."""

from __future__ import annotations

import os
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path

import jinja2
import matplotlib.pyplot as plt
import numpy as np

from .._scverse.container import Data
from .._scverse.stored import Stored
from .sections import ReportSections


def report(
    data: Data,
    path: str | os.PathLike[str],
    *,
    title: str = "Factor analysis",
    gene_symbols: str | None = None,
    rng: int | np.random.Generator | None = 0,
    key: str = "factor",
) -> None:
    """Write one self-contained HTML file with a fit's design, factors and checks, and the results stored beside it.

    The object isn't changed. Every stored test, check, comparison of numbers of factors, measure of stability and set
    of latent classes is shown, whatever its `key_added`. What can't be shown, such as a test that was run before the
    cells were subset, is replaced by the reason. If :func:`mufactor.tl.diagnose` hasn't been run on these cells, its
    checks are computed for the report alone.

    Parameters
    ----------
    data
        An object with a fit.
    path
        The file to write or overwrite.
    title
        The page's heading.
    gene_symbols
        A `var` column of names to use for the features. Stored tables keep the names that they were made with.
    rng
        Seed of the choice of cells and of the randomised residuals.
    key
        The fit to use.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> import mufactor as mf
    >>> mdata = mf.datasets.simulate(n_cells=600, n_factors=3)
    >>> mf.tl.factor(mdata, 3, donor_key="donor")
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     mf.report(mdata, pathlib.Path(folder) / "report.html")
    """
    file = Path(path).expanduser()
    _check_path(file)
    content = ReportSections(Stored(data, key), gene_symbols, rng)
    with plt.ioff():
        sections = content.by_heading()
    source = files(__package__).joinpath("page.html.jinja").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    template = environment.from_string(source)
    text = template.render(title=title, summary=content.summary(), sections=sections, version=version("mufactor"))
    file.write_text(text, encoding="utf-8")


def _check_path(file: Path) -> None:
    advice = "Name a file in an existing folder, such as 'report.html'."
    if file.is_dir():
        raise FileNotFoundError(f"{str(file)!r} is a folder. {advice}")
    if not file.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {str(file.parent)!r}. {advice}")
    if file.suffix in (".h5ad", ".h5mu"):
        raise ValueError(f"{file.name!r} is a name for data, which the report would overwrite. End it in '.html'.")
