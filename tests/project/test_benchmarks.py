"""The benchmarks' verdicts. `make bench-toy` runs their cases."""

import importlib
import os
import random
import subprocess
import sys
from contextlib import closing
from itertools import islice
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from benchmarks import measure, prices, report, verify
from benchmarks.__main__ import make_parser, run
from benchmarks.cases import FIXED, TARGETS, Mode, case
from benchmarks.contenders import CONTENDERS
from benchmarks.floor import count_work
from benchmarks.fresh import fresh_cases
from benchmarks.kinds import KINDS, shrunk
from benchmarks.networks import NETWORKS
from benchmarks.results import Results, Row
from benchmarks.workers import Worker
from benchmarks.workload import make_workload

import ndnn
from ndnn._core.types import FLOAT32
from ndnn._cpu.compiled import variant
from ndnn._cpu.conv import choice as conv_choice
from ndnn._cpu.conv import prices as conv_prices
from ndnn._cpu.device import CpuDevice
from processes import in_fresh_process, python
from rounding import watched_products


def fc_results(*ratios):
    return Results({}, [Row("fc", str(i), {"layer": 1, "torch": ratio, "ort": 9}) for i, ratio in enumerate(ratios)])


@pytest.mark.parametrize(("ratios", "met"), [((1.0, 1.5), True), ((1.0, 1.4), False), ((0.9, 5), False)])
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


def test_fast_precision_is_reported_apart_and_names_each_rival():
    seconds = {"layer": 1, "float32": 2, "ort": 3, "openvino-default": 0.5}
    errors = dict.fromkeys(seconds, 1e-6) | {"layer": 3e-4}
    results = Results({}, [Row(group, "", seconds, errors=errors) for group in ("fast-products", "fast-networks")])
    assert [(group.ratios, group.met) for group in results.summaries()] == [([2], True), ([3], True), ([0.5], False)]
    assert not results.meet_targets()
    text = report.summary(results)
    assert text.startswith("| ndnn in fast precision, against")
    assert "| the fastest peer in float32" in text
    assert "layer 1000 (3e-04), float32 2000 (1e-06)" in text


@pytest.mark.parametrize("op", ["fc", "conv", "resnet20", "resnet50", *NETWORKS])
def test_every_product_of_a_fast_case_is_fast_and_none_of_its_float32_rival(op):
    small = shrunk(next(fixed for fixed in FIXED if fixed.is_fast and fixed.op == op))
    w = make_workload(small, fused=True)
    for contender, is_fast in ("function" if small.mode is Mode.TRAINING else "layer", True), ("float32", False):
        with watched_products() as problems:
            CONTENDERS[contender].build(w)()
        flags = [problem.fast for problem in problems if getattr(problem, "columns", 0) != 1]  # not the loss
        assert set(flags) == {is_fast}


def test_merged_runs_keep_each_best_time(tmp_path):
    fc_results(2, 3).save(tmp_path / "first")
    fc_results(4, 1, 5).save(tmp_path / "second")
    assert [row.ratio for row in Results.load([tmp_path / "first", tmp_path / "second"]).rows] == [2, 1, 5]


def test_fresh_cases_follow_the_seed_and_cover_every_group_and_operator():
    assert fresh_cases(3) == fresh_cases(3) != fresh_cases(4)
    assert {drawn.group for drawn in fresh_cases(3)} == TARGETS.keys()
    assert {drawn.operator for seed in range(5) for drawn in fresh_cases(seed)} >= {one.operator for one in FIXED}


def test_every_group_kind_and_gradient_has_a_fixed_case():
    assert {fixed.group for fixed in FIXED} == TARGETS.keys()
    assert {fixed.op for fixed in FIXED} == KINDS.keys()
    gradients = (shrunk(fixed) for fixed in FIXED if fixed.mode is Mode.GRADIENT and not KINDS[fixed.op].downloads)
    called = {node.op for small in gradients for node in make_workload(small, fused=True).nodes}
    assert called == set(ndnn.grad.__all__) - {"pool2d", "pool3d", "max_pool2d_with_index"}  # these call the others


@pytest.mark.parametrize(
    ("op", "billions"),
    [("resnet50", 4.09), ("efficientnet_b0", 0.386), ("mobilenet_v3_small", 0.0565)],
)
def test_a_network_has_its_usual_count_of_multiplications(op, billions):
    work = count_work(make_workload(case("networks", op, 1, 3, 224, 224), fused=False))
    assert work.operations / 2e9 == pytest.approx(billions, rel=0.01)


@pytest.mark.parametrize("name", NETWORKS)
def test_ndnn_runs_the_example_itself_and_the_others_the_same_network(name):
    small, network = shrunk(case("networks", name, 2, 3, 224, 224)), NETWORKS[name]
    timed, plain = CONTENDERS["layer"].build(make_workload(small, fused=True)), make_workload(small, fused=False)
    example = getattr(importlib.import_module(f"examples.{network.example}"), network.class_name)
    with mock.patch.object(example, "__call__", autospec=True, side_effect=example.__call__) as call:
        y = timed()
    call.assert_called_once()
    assert verify.excess(plain, [y], verify.expected(plain)) <= 1


@pytest.mark.parametrize(
    ("name", "op", "count"), [("unet", "concatenate", 3), ("convnext_atto", "fc", 25), ("efficientnet_b0", "fc", 33)]
)
def test_the_peers_get_a_network_in_its_usual_form(name, op, count):
    nodes = make_workload(shrunk(case("networks", name, 1, 3, 224, 224)), fused=False).nodes
    assert [node.op for node in nodes].count(op) == count
    assert all(len(node.shape) == 4 for node in nodes[:-1])


def test_a_peer_s_worker_does_not_load_ndnn():
    source = "import sys, benchmarks.workers; print('ndnn' in sys.modules)"
    assert python(f"import sys; sys.path[:0] = {sys.path}; {source}") == "False"


def blas_settings(bench):
    return os.environ.get("OPENBLAS_CORETYPE"), os.environ.get("OPENBLAS_L2_SIZE")


def blas_settings_of_workers(*arguments):
    os.environ.update(OPENBLAS_CORETYPE="Nehalem", OPENBLAS_L2_SIZE="512")
    with mock.patch("benchmarks.floor.FMA_STEPS", 1):  # the machine's peak is of no interest here
        run(make_parser().parse_args(["tiny", "--match=fc", "--only=numpy", "--rounds=0", "--quick", *arguments]))
    with closing(Worker()) as worker:
        return worker.ask(blas_settings)


def test_a_timed_run_frees_openblas_and_a_toy_run_leaves_it_alone():
    assert in_fresh_process(blas_settings_of_workers) == (None, None)
    assert in_fresh_process(blas_settings_of_workers, "--toy") == ("Nehalem", "512")


@pytest.mark.parametrize(("view", "last"), [("last", False), ("first", True), ("fortran", False)])
def test_a_view_holds_the_values_of_the_contiguous_case(view, last):
    dense, permuted = (
        make_workload(case("views", "max_pool", 2, 3, 4, 5, k=2, stride=2, last=last, view=name), True).x
        for name in ("", view)
    )
    assert not permuted.flags.c_contiguous
    np.testing.assert_array_equal(permuted, dense)


def test_a_training_step_matches_the_reference_and_lowers_the_loss():
    small = case("training", "resnet20", 3, 3, 8, 8, thin=4, dtype="float64")
    step = CONTENDERS["function"].build(make_workload(small, fused=True))
    first, want = step(), verify.expected(make_workload(small, fused=False))
    for got, right in zip(first, want, strict=True):
        np.testing.assert_allclose(got, right, rtol=0, atol=1e-10 * np.abs(right).max())
    assert step()[0] < first[0]


def test_a_gradient_through_a_relu_is_still_checked():
    w = make_workload(case("grad-others", "batch_norm_training", 4, 3, 5, 5, activation="relu"), fused=False)
    dx, dscale, dbias = want = verify.expected(w)
    assert verify.excess(w, [dx, dscale, dbias], want) == 0
    assert verify.excess(w, [dx, dscale * 1.03, dbias], want) > 1
    assert verify.excess(w, [dx, dscale], want) == np.inf
    assert np.isnan(verify.excess(w, [dx, dscale, dbias * np.nan], want))


def test_work_is_counted_for_the_direct_algorithm():
    strided = case("conv", "conv", 2, 4, 9, 7, out=6, k=3, stride=2, groups=2)
    outputs = 2 * 6 * 5 * 4
    assert count_work(make_workload(strided, False)) == (
        2 * outputs * 2 * 9,
        4 * (2 * 4 * 9 * 7 + 6 * 2 * 9),
        4 * outputs,
    )


def test_a_wrong_result_is_not_timed(monkeypatch):
    small = case("fc", "fc", 3, 5, out=7)
    w = make_workload(small, fused=False)
    [want] = verify.expected(w)
    assert verify.excess(w, [want * (1 + 2e-5)], [want]) == pytest.approx(2)
    assert verify.excess(w, [want.T], [want]) == np.inf
    with closing(measure.Runner(["numpy"], 1, 0, None)) as runner:
        assert runner.measure(small).fastest_peer == "numpy"
        monkeypatch.setattr(measure, "PEER_ALLOWANCE", 0)  # which float32 cannot meet
        row = runner.measure(small)
    assert (row.seconds, list(row.failures)) == ({}, ["numpy"])


def test_fitted_prices_choose_as_those_that_made_the_timings_do():
    backend, chance, trials = CpuDevice(), random.Random(0), []
    kernels = variant("conv", backend.isa, FLOAT32)
    current = conv_prices.prices_for(kernels.lanes * FLOAT32.itemsize)
    true = current | {name: (current[name] + 1) * chance.uniform(0.2, 5) for name in conv_prices.FITTED}
    for problem in islice(prices.problems(chance), 40):
        rivals, search = prices.rival_schemes(backend, problem, chance), conv_choice.new_search(backend, problem, true)
        cycles = np.array([search.grown(rival.candidate, rival.growth).cycles for rival in rivals])
        trials.append(prices.Trial(*prices.count_work(backend, problem, rivals, current), cycles))
    fitted = prices.fit(trials)
    assert dict(zip(conv_prices.FITTED, fitted, strict=True))["fma"] == pytest.approx(true["fma"])
    assert max(prices.regrets(trials, fitted)) == pytest.approx(1)
    assert max(prices.regrets(trials, np.array([current[name] for name in conv_prices.FITTED]))) > 1.05
    seconds = prices.time_schemes(backend, problem, [rival.scheme for rival in rivals[:2]])
    assert seconds.shape == (2,)


def test_the_simulator_runs_a_network_and_counts_its_tasks():
    options = ["networks", "--match", "mobilenet", "--cores", "4", "--seconds", "0", "--worst", "50"]
    command = [sys.executable, "-m", "benchmarks.cores", *options]
    output = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=True).stdout
    assert "Mean (worst) at full precision" in output
    (stem,) = (line.split("|") for line in output.splitlines() if "Conv 1x224x224x3 to 1x112x112x16" in line)
    jobs, tasks = map(int, stem[-3:-1])
    assert jobs == 1
    assert tasks >= 8  # on 16 cores
