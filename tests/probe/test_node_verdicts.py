"""Whom the probe blames, on simulated clusters. benchmarks/bench_probe.py runs many more."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from pilothouse_pod.probe.node_verdicts import judge
from pilothouse_pod.records import jsonform
from pilothouse_pod.records.survey import BURN_IN, CPU, NETWORK, NODE, NVLINK, Gpu, Node, Survey, Trial
from support.surveys import blamed, in_racks, simulate, slow_nodes

NOISE = {"noise": 0.025, "spread": 0.015}
CLUSTERS = {2: 100, 3: 100, 4: 60, 7: 40, 20: 40, 72: 20, 501: 3, 2000: 1}  # nodes -> how many are simulated


def verdicts(survey):
    return "".join(node.verdict[0] for node in judge(survey).nodes)


def test_99_in_100_healthy_clusters_pass_whole():
    passed = [
        judge(simulate(in_racks(size), seed=seed, **NOISE)).all_pass
        for size, count in CLUSTERS.items()
        for seed in range(count)
    ]
    assert sum(passed) >= 0.99 * len(passed)


@pytest.mark.parametrize("size", [size for size in CLUSTERS if size >= 20])
def test_95_in_100_slow_nodes_are_found_and_no_other(size):
    found = planted = 0
    for seed in range(CLUSTERS[size]):
        racks = in_racks(size, 10)
        named = blamed(simulate(racks, slow := slow_nodes(size, seed), seed=seed, **NOISE))
        assert named <= slow.keys()
        found, planted = found + len(named), planted + len(slow)
    assert found >= 0.95 * planted


@pytest.mark.parametrize("size", [3, 4, 5, 6, 19, 36])
@pytest.mark.parametrize("fault", [0.5, "it hung"])
def test_one_bad_nic_is_named_wherever_it_is_and_its_partner_passes(size, fault):
    for index in range(size):
        survey = simulate(in_racks(size), {f"n{index}": {NETWORK: fault}})
        assert verdicts(survey) == "p" * index + "f" + "p" * (size - index - 1)
        assert judge(survey).nodes[index].slow == (fault == 0.5)


@pytest.mark.parametrize("size", [36, 1800])
def test_the_rounds_do_not_grow_with_the_cluster_and_pairs_keep_to_their_links(size):
    racks, rounds = in_racks(size), []
    simulate(racks, {"n1": {NETWORK: 0.5, NVLINK: 0.5}}, rounds=rounds)
    assert [test for test, _ in rounds] == [NODE, NVLINK, NVLINK, NETWORK, NETWORK]
    for test, groups in rounds[1:]:
        assert {racks[a] == racks[b] for a, b in groups} == {test == NVLINK}
        assert len({name for group in groups for name in group}) == 2 * len(groups)


@pytest.mark.parametrize(
    ("size", "faults", "expected", "words"),
    [
        (1, {}, "p", ""),
        (2, {0: {"matmul": 0.8}}, "fp", "Matmul in TFLOP/s: 1,280 and 1,280, where 1,600 is typical"),
        (2, {0: {NETWORK: "it hung"}}, "uu", "no single node"),
        (2, {0: {"digests": "bbbb"}}, "uu", "no single node"),
        (2, {0: {"digests": "abaa"}}, "fu", "GPU 1 computed a product that only 1 of 8"),
        (4, {3: {NODE: "it hung"}}, "pppf", "The node test failed: it hung"),
        (4, {0: {"fault": "Its pod vanished"}}, "fppp", "Its pod vanished"),
        (4, {n: {"matmul": 0.5} for n in range(3)}, "pppp", ""),
        (4, {n: {NODE: "no CUDA"} for n in range(3)}, "uuup", "no CUDA"),
        (4, {n: {"fault": "no torch"} for n in range(4)}, "uuuu", "most nodes could not take part: no torch"),
        (4, {n: {"digests": "aaab"} for n in range(4)}, "uuuu", "no single node"),
        (6, {n: {NETWORK: 0.4} for n in range(6)}, "uuuuuu", "below the pass mark of 160 GB/s, at about 128"),
        (6, {n: {NETWORK: 0.53 if n else 0.49} for n in range(6)}, "fppppp", "the pass mark is 160"),
        (6, {0: {NETWORK: "down"}, 1: {NETWORK: "down"}}, "ffpppp", "down with n3"),
    ],
)
def test_verdicts(size, faults, expected, words):
    survey = simulate(in_racks(size), {f"n{index}": fault for index, fault in faults.items()})
    judgement = judge(survey)
    assert verdicts(survey) == expected
    assert words in " ".join([*judgement.problems, *(node.evidence for node in judgement.nodes)])


@pytest.mark.parametrize("racks", ["aab", "abb", "aabbb", "abbbb"])
def test_no_pair_tries_nvlink_across_racks(racks):
    trials = simulate({f"{rack}{index}": rack for index, rack in enumerate(racks)}).trials
    assert {each.nodes[0][0] == each.nodes[1][0] for each in trials if each.test == NVLINK} == {True}


def test_a_test_that_fails_everywhere_is_not_tried_again():
    rounds = []
    simulate(in_racks(8), {name: {NETWORK: "it hung"} for name in in_racks(8)}, rounds=rounds)
    assert [test for test, _ in rounds] == [NODE, NVLINK, NETWORK]


def test_a_partner_that_dies_does_not_take_a_suspect_with_it():
    survey = simulate(in_racks(4))
    trials = [each for each in survey.trials if each.test != NETWORK]
    trials += [
        Trial(test=NETWORK, nodes=("n0", "n2"), figures={NETWORK: 300}),
        Trial(test=NETWORK, nodes=("n1", "n3"), error="it hung"),
        Trial(test=NETWORK, nodes=("n3", "n2"), figures={NETWORK: 300}),
        Trial(test=NETWORK, nodes=("n1", "n0"), error="it hung"),
    ]
    survey = replace(survey, trials=tuple(trials))
    assert verdicts(survey) == "pfpp"
    assert verdicts(replace(survey, nodes=(replace(survey.nodes[0], fault="gone"), *survey.nodes[1:]))) == "fupp"


def alone(test, *gpus_and_speeds):
    nodes = tuple(Node(name=f"n{index}") for index in range(len(gpus_and_speeds)))
    trials = tuple(
        Trial(test=test, nodes=(node.name,), gpus=(gpu,), figures={"sustained": speed})
        for node, (gpu, speed) in zip(nodes, gpus_and_speeds, strict=True)
    )
    return Survey(tests=(test,), expected=len(nodes), nodes=nodes, trials=trials)


def test_one_burn_in_is_enough_to_blame_and_one_short_trial_is_not():
    nodes = [(Gpu(name="GB200"), speed) for speed in (100, 100, 80)]
    assert (verdicts(alone(BURN_IN, *nodes)), verdicts(alone(NODE, *nodes))) == ("ppf", "ppu")


def test_cpus_have_a_wide_margin_and_a_node_that_fell_back_to_them_fails():
    cpu, gpu = Gpu(name=CPU), Gpu(name="GB200")
    assert verdicts(alone(BURN_IN, (cpu, 100), (cpu, 100), (cpu, 50), (cpu, 10))) == "pppf"
    assert verdicts(alone(NODE, (gpu, 100), (gpu, 100), (cpu, 100), (replace(gpu, repeats=False), 100))) == "ppff"


def test_a_node_of_an_unknown_rack_is_no_pass_and_one_alone_in_its_rack_is():
    assert verdicts(simulate(in_racks(4) | {"lone": "other", "unknown": ""})) == "pppppu"


def test_a_survey_of_format_1_is_judged_as_it_was():
    stored = json.loads(Path(__file__).with_name("survey_format_1.json").read_text())
    judgement = judge(jsonform.load(Survey, stored))
    assert [node.name for node in judgement.of("fail")] == ["real-2"] and len(judgement.of("pass")) == 3


def test_the_evidence_names_the_slow_gpu():
    gpus = tuple(Gpu(name="GB200", figures={"matmul": speed}) for speed in (100, 100, 70, 100))
    survey = alone(BURN_IN, *[(gpus[0], speed) for speed in (100, 100, 70)])
    survey = replace(survey, trials=(*survey.trials[:2], replace(survey.trials[2], gpus=gpus)))
    assert judge(survey).nodes[2].evidence == "Sustained matmul in TFLOP/s: 70 on GPU 2, where 100 is typical"


def test_a_pod_that_vanishes_in_a_paired_test_does_not_count_against_its_partner():
    survey = simulate(in_racks(4), {"n0": {"fault": "Its pod vanished"}})
    spoilt = Trial(test=NETWORK, nodes=("n0", "n1"), error="it did not end")
    others = [each for each in survey.trials if each.test != NETWORK or "n1" not in each.nodes]
    partner = judge(replace(survey, trials=(*others, spoilt, spoilt))).nodes[1]
    assert partner.verdict == "untested" and "n0" not in partner.evidence
