"""A fit doesn't depend on the type of its values or on the number of threads."""

import itertools
import queue
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest
from helpers import record_instances
from threadpoolctl import threadpool_info, threadpool_limits

import mufactor as mf
from mufactor._data import normalisation
from mufactor._data.blocks import Blocks
from mufactor._fit import fitting
from mufactor._fit.exact.scatter import Scatter
from mufactor._fit.variational.engine import VariationalEngine
from mufactor._util import parallel

PATIENCE = 120
"""Seconds for which one thread waits for another before the test fails."""


class Fit(NamedTuple):
    model: mf.FactorModel
    scores: np.ndarray


def fit(X, donors):
    model = mf.FactorModel(3, progress=False)
    return Fit(model, model.fit_transform(X, groups=donors))


def assert_same_fit(found, expected, tolerance):
    """The scores' posterior standard deviations are above 0.1, so all tolerances are far below them."""
    np.testing.assert_allclose(found.scores, expected.scores, rtol=0, atol=tolerance)
    np.testing.assert_allclose(
        found.model.standardized_components_, expected.model.standardized_components_, rtol=0, atol=tolerance
    )
    np.testing.assert_allclose(found.model.noise_variance_, expected.model.noise_variance_, rtol=tolerance)
    np.testing.assert_allclose(found.model.donor_variance_, expected.model.donor_variance_, rtol=tolerance)
    assert found.model.log_likelihood_ == pytest.approx(expected.model.log_likelihood_, rel=tolerance / 100)


@pytest.fixture(scope="module")
def cells():
    """The same cells in three forms, each in float32. There are just enough for single precision and for threads."""
    mdata = mf.datasets.simulate(2700, {"rna": 200}, n_factors=3, likelihood="negative_binomial", mean_count=0.4)
    counts = mdata["rna"].X
    logs = counts.log1p()
    # Far from zero, float32 would lose the variance if products were taken before centring.
    matrices = {"counts": counts, "sparse": logs, "dense": logs.toarray() + np.float32(100)}
    assert all(matrix.dtype == np.float32 for matrix in matrices.values())
    return matrices, mdata.obs["donor"].to_numpy()


@pytest.mark.parametrize("form", ["dense", "sparse"])
def test_the_exact_engine_gives_one_fit_for_either_type(cells, monkeypatch, form):
    matrices, donors = cells
    scatters = record_instances(monkeypatch, Scatter)
    single = fit(matrices[form], donors)
    double = fit(matrices[form].astype(np.float64), donors)
    assert single.model.objective_ == "log_likelihood"
    assert scatters and all(scatter.tall and not scatter.wide for scatter in scatters)
    assert_same_fit(single, double, tolerance=5e-5)


def test_counts_in_single_precision_give_the_fit_of_double_precision(cells, monkeypatch):
    matrices, donors = cells
    engines = record_instances(monkeypatch, VariationalEngine)
    of_float32 = fit(matrices["counts"], donors)
    of_float64 = fit(matrices["counts"].astype(np.float64), donors)
    assert {engine.passes.dtype for engine in engines} == {np.float32}

    monkeypatch.setattr("mufactor._fit.variational.passes.SINGLE_PRECISION_ENTRIES", np.inf)
    double = fit(matrices["counts"].astype(np.float64), donors)
    assert not np.array_equal(of_float64.scores, double.scores), "The precision didn't change."
    assert_same_fit(of_float32, double, tolerance=2e-4)
    assert_same_fit(of_float64, double, tolerance=2e-4)


@pytest.fixture
def two_threads(monkeypatch):
    """Allow two threads, whatever the number of cores and `OMP_NUM_THREADS`."""
    with threadpool_limits(2):
        # Some BLAS libraries can't be asked for more threads than there are cores, and some can't be asked at all.
        if max(blas_limits(), default=1) < 2:
            monkeypatch.setattr(parallel, "n_threads", lambda: 2)
        yield


def blas_limits():
    return [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"]


@pytest.fixture
def passes(monkeypatch):
    """For each pass over the data, the threads that worked on it."""
    threads_of_passes = []
    total = Blocks.total

    def watched_total(blocks, work, *per_cell):
        if work is normalisation._as_sparse:
            # The probe of a few cells is no pass.
            return total(blocks, work, *per_cell)
        caller = threading.current_thread()
        threads = set()
        threads_of_passes.append(threads)
        arrivals = itertools.count()
        first_two = threading.Barrier(2, timeout=PATIENCE)

        def watched_work(*arguments):
            threads.add(threading.current_thread())
            # On one core, the first worker might otherwise take every block before the second has started.
            if threading.current_thread() is not caller and next(arrivals) < 2:
                first_two.wait()
            return work(*arguments)

        return total(blocks, watched_work, *per_cell)

    monkeypatch.setattr(Blocks, "total", watched_total)
    monkeypatch.setattr("mufactor._data.blocks.THREADED_STORED_ENTRIES", 0)
    return threads_of_passes


@pytest.mark.parametrize(
    ("form", "dtype", "tolerance"),
    [("dense", np.float64, 1e-8), ("sparse", np.float32, 5e-5), ("counts", np.float32, 2e-4)],
)
def test_one_thread_and_two_give_the_same_fit(cells, passes, request, form, dtype, tolerance):
    matrices, donors = cells
    X = matrices[form].astype(dtype)
    with threadpool_limits(1):
        alone = fit(X, donors)
    assert set.union(*passes) == {threading.current_thread()}

    passes.clear()
    request.getfixturevalue("two_threads")
    together = fit(X, donors)
    assert {len(threads) for threads in passes} == {2}
    assert_same_fit(together, alone, tolerance)


def in_another_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def scores_of(mdata):
    mf.tl.factor(mdata, 2, donor_key="donor", progress=False)
    return mdata.obsm["X_factor"]


class TestFitsInSeveralThreads:
    @pytest.fixture(autouse=True)
    def blas_has_two_threads(self):
        # While one thread holds a limit, threadpoolctl ignores the others. So the thread that sets this one ends.
        limit = in_another_thread(threadpool_limits, 2, "blas")
        yield
        in_another_thread(limit.restore_original_limits)

    @pytest.fixture
    def objects(self):
        """One for each thread, for both engines."""
        return [
            mf.datasets.simulate(200, {"rna": 20}, n_factors=2, likelihood=likelihood, mean_count=2)
            for likelihood in ("gaussian", "negative_binomial", "gaussian")
        ]

    @pytest.fixture
    def overlap_fits(self, objects, monkeypatch):
        """A function that starts every fit and then ends them in the same order, which defeats a plain `with`."""
        solve = fitting.solve_given
        paused = queue.Queue()

        def solve_when_released(*arguments, **options):
            released = threading.Event()
            paused.put(released)
            assert released.wait(PATIENCE)
            return solve(*arguments, **options)

        def overlap():
            with ThreadPoolExecutor(len(objects)) as pool:
                running = []
                for mdata in objects:
                    future = pool.submit(scores_of, mdata)
                    running.append((future, paused.get(timeout=PATIENCE)))
                for future, released in running:
                    released.set()
                    future.result()

        monkeypatch.setattr(fitting, "solve_given", solve_when_released)
        return overlap

    def test_they_give_what_each_gives_alone(self, objects):
        expected = [scores_of(mdata.copy()) for mdata in objects]
        # pandas and scikit-learn change the filters for moments, and can leave one behind if two such moments meet.
        with warnings.catch_warnings(), ThreadPoolExecutor(len(objects)) as pool:
            found = list(pool.map(scores_of, objects))
        np.testing.assert_allclose(found, expected, atol=1e-10)

    def test_they_leave_the_warning_filters_as_they_were(self, overlap_fits):
        before = list(warnings.filters)
        overlap_fits()
        assert warnings.filters == before

    def test_they_leave_the_limit_of_blas_as_it_was(self, overlap_fits):
        before = blas_limits()
        overlap_fits()
        assert blas_limits() == before
