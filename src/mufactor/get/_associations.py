from __future__ import annotations

import pandas as pd

from .._scverse.classes import with_class_names
from .._scverse.container import Data
from .._scverse.results import load_result, result_names
from .._scverse.stored import Stored
from .._util.messages import unknown

PARTS = ("table", "overall", "skipped")


def associations(
    data: Data, key_added: str = "associations", *, part: str = "table", key: str = "factor"
) -> pd.DataFrame:
    """Get a stored test of :func:`mufactor.tl.associate` or :func:`mufactor.tl.associate_composition`.

    It is refused if the object no longer has the cells and labels that were tested, as after subsetting.

    Parameters
    ----------
    data
        An object with a fit and a test.
    key_added
        The test's. One of composition that was given none is `"latent_classes/composition"`.
    part
        `"table"`, `"overall"` for the test over all factors or classes, or `"skipped"` for what couldn't be tested.
    key
        The fit to use.

    Returns
    -------
    A copy of the table, with all of the test's arguments in its `attrs`.

    Examples
    --------
    >>> import mufactor as mf
    >>> mdata = mf.datasets.simulate(n_cells=600, n_factors=3)
    >>> mf.tl.factor(mdata, 3, donor_key="donor")
    >>> _ = mf.tl.associate(mdata, "~ condition", reference={"condition": "treated"}, key_added="reversed")
    >>> mf.get.associations(mdata, "reversed").attrs["reference"]
    {'condition': 'treated'}
    """
    stored = Stored(data, key)
    is_of_classes = key_added in result_names(stored, "associate_composition")
    test = load_result(stored, "associate_composition" if is_of_classes else "associate", key_added)
    if part not in PARTS or part not in test.value:
        raise ValueError(unknown("part", part, [name for name in PARTS if name in test.value]))
    table = with_class_names(stored, test) if is_of_classes and part == "table" else test.value[part].copy()
    table.attrs = dict(test.arguments)
    return table
