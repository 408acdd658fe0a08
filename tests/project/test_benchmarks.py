"""The benchmarks' verdicts. `make bench-toy` runs their cases."""

import random
from contextlib import closing
from itertools import islice

import numpy as np
import pytest
from benchmarks import measure, prices, report
from benchmarks.cases import FIXED, TARGETS, case
from benchmarks.data import Data
from benchmarks.floor import count_work
from benchmarks.fresh import fresh_cases
from benchmarks.results import Results, Row
from benchmarks.verify import excess, expected

from ndnn._core.types import FLOAT32
from ndnn._cpu.compiled.conv import load
from ndnn._cpu.conv import choice as conv_choice
from ndnn._cpu.conv import prices as conv_prices
from ndnn._cpu.device import CpuDevice


def fc_results(*ratios):
    return Results({}, [Row("fc", str(i), {"layer": 1, "torch": ratio, "ort": 9}) for i, ratio in enumerate(ratios)])


@pytest.mark.parametrize(("ratios", "met"), [((1.0, 1.4), True), ((1.0, 1.3), False), ((0.8, 5), False)])
def test_a_group_needs_its_mean_and_its_worst_case(ratios, met):
    results = fc_results(*ratios)
    assert results.meet_targets() == met
    assert ("| yes |" in report.summary(results)) == met


@pytest.mark.parametrize(
    "row", [Row("fc", "no peer", {"layer": 1}), Row("fc", "wrong", {"layer": 1, "ort": 9}, {"function": "wrong"})]
)
def test_a_failed_or_lone_case_misses_the_targets(row):
    results = fc_results(9, 9)
    results.rows.append(row)
    assert not results.meet_targets()


def test_merged_runs_keep_each_best_time(tmp_path):
    fc_results(2, 3).save(tmp_path / "first")
    fc_results(4, 1, 5).save(tmp_path / "second")
    assert [row.ratio for row in Results.load([tmp_path / "first", tmp_path / "second"]).rows] == [2, 1, 5]


def test_fresh_cases_follow_the_seed_and_cover_every_group_and_operator():
    assert fresh_cases(3) == fresh_cases(3) != fresh_cases(4)
    assert {drawn.group for drawn in fresh_cases(3)} == TARGETS.keys()
    assert {drawn.op for seed in range(5) for drawn in fresh_cases(seed)} >= {fixed.op for fixed in FIXED}


def test_work_is_counted_for_the_direct_algorithm():
    strided = case("conv", "conv", 2, 4, 9, 7, out=6, k=3, stride=2, groups=2)
    outputs = 2 * 6 * 5 * 4
    assert count_work(strided, Data(strided)) == (2 * outputs * 2 * 9, 4 * (2 * 4 * 9 * 7 + 6 * 2 * 9), 4 * outputs)


def test_a_wrong_result_is_not_timed(monkeypatch):
    small = case("fc", "fc", 3, 5, out=7)
    want = expected(small, Data(small))
    assert excess(small, want * (1 + 2e-5), want) == pytest.approx(2)
    assert excess(small, want.T, want) == np.inf
    with closing(measure.Runner(["numpy"], 1, 0, None)) as runner:
        assert runner.measure(small).fastest_peer == "numpy"
        monkeypatch.setattr(measure, "excess", lambda *_: np.nan)
        row = runner.measure(small)
    assert (row.seconds, list(row.failures)) == ({}, ["numpy"])


def test_fitted_prices_choose_as_those_that_made_the_timings_do():
    backend, chance, trials = CpuDevice(), random.Random(0), []
    kernels = load(backend, FLOAT32)
    current = conv_prices.prices_for(kernels.lanes * FLOAT32.itemsize)
    true = current | {name: (current[name] + 1) * chance.uniform(0.2, 5) for name in conv_prices.FITTED}
    for problem in islice(prices.problems(chance), 40):
        rivals, search = prices.rival_schemes(kernels, problem, chance), conv_choice.Search(kernels, problem, true)
        cycles = np.array([search.grown(rival.form, rival.growth).cycles for rival in rivals])
        trials.append(prices.Trial(*prices.count_work(kernels, problem, rivals, current), cycles))
    fitted = prices.fit(trials)
    assert dict(zip(conv_prices.FITTED, fitted, strict=True))["fma"] == pytest.approx(true["fma"])
    assert max(prices.regrets(trials, fitted)) == pytest.approx(1)
    assert max(prices.regrets(trials, np.array([current[name] for name in conv_prices.FITTED]))) > 1.05
    seconds = prices.time_schemes(backend, problem, [rival.scheme for rival in rivals[:2]])
    assert seconds.shape == (2,)
