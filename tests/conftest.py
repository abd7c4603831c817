import os
from pathlib import Path

import matplotlib
import matplotlib.pyplot as plt
import pytest
from hypothesis import settings

matplotlib.use("Agg")
matplotlib.rcParams["figure.max_open_warning"] = 0  # The docstrings' examples leave their figures open.
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """The folder of real data and reference fits, which is not part of the repository."""
    folder = Path(os.environ.get("MUFACTOR_TEST_DATA", Path(__file__).parents[2] / "shared"))
    if not (folder / "data").is_dir():
        if os.environ.get("MUFACTOR_REQUIRE_TEST_DATA"):
            pytest.fail(f"The real data and reference fits are required, and {folder} doesn't hold them.")
        pytest.skip(f"The real data and reference fits aren't in {folder}. Set MUFACTOR_TEST_DATA.")
    return folder


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")
