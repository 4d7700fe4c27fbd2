import pytest
from planning_runs import plan

PREFERRED = (
    r"/tasSettings.topologyRequest.kueue\.x-k8s\.io/podset-preferred-topology=cloud.google.com/gce-topology-block"
)


def crossing(found):
    return [group.name for group in found.placement.groups if group.crosses_nvlink]


@pytest.mark.parametrize(
    ("recipe", "change", "slice_size", "racks", "idle", "across"),
    [
        ("405b", "", 16, 4, 8, ["PP"]),
        ("405b", "gpus=2048", 16, 32, 64, ["PP", "DP"]),
        ("deepseek", "", 16, 4, 8, ["PP"]),
        ("70b", "", 16, 1, 2, []),
        ("70b", "gpus=288", 18, 4, 0, ["PP"]),
        ("70b", "gpus=96", 12, 2, 12, ["PP"]),
        ("oss", "gpus=288 ep=32", 8, 5, 18, ["DP"]),  # slices of 18 would cut the expert groups
        ("70b", "task=lora gpus=128 gbs=128", 16, 2, 4, ["DP"]),  # LoRA numbers PP before DP
        ("8b", "gpus=16", 0, 0, 0, ["DP"]),
    ],
)
def test_slices_racks_and_what_crosses_them(recipe, change, slice_size, racks, idle, across):
    found = plan(recipe, change)
    assert (found.placement.slice_size, found.placement.racks, found.placement.idle_nodes) == (slice_size, racks, idle)
    assert crossing(found) == across


@pytest.mark.parametrize(("change", "nearest"), [("ep=128 pp=2 vp=8", "ep to 64"), ("slice=8", "ep to 32")])
def test_a_hybridep_group_that_spans_racks_is_refused(change, nearest):
    (problem,) = plan("deepseek", change).layout_problems
    assert "would span racks" in problem
    assert nearest in problem


def test_plain_all_to_all_may_span_racks():
    found = plan("oss", "gpus=128 ep=128")
    assert found.valid
    assert "EP" in crossing(found)


def test_hybridep_may_span_nodes_where_there_are_no_racks():
    found = plan("qwen", "/platform=a3ultra precision=bf16")
    assert (found.valid, found.run.tuning.dispatcher) == (True, "hybridep")
    assert "EP" in crossing(found)


@pytest.mark.parametrize(
    ("recipe", "change", "words"),
    [
        ("deepseek", PREFERRED, "podset-slice-size: 16"),
        ("8b", "gpus=32 tp=16", "tp=16 spans nodes"),
        ("oss", "gpus=76 ep=4 pp=1 mbs=1", "slices of only 1"),
    ],
)
def test_a_poor_placement_is_a_warning(recipe, change, words):
    found = plan(recipe, change)
    assert found.layout_problems == ()
    assert any(words in warning for warning in found.warnings)
