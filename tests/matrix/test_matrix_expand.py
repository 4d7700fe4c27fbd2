import codecs
import contextlib
import itertools
import re

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from matrix_files import expand, names, refused, write_matrix

from pilothouse.errors import InputError
from pilothouse.sweeps.case_request import release_of
from pilothouse.sweeps.cases import load_matrix
from pilothouse.sweeps.expressions import parse_template
from support import ROOT
from support.commands import cli

PLAIN = """\
spec:
  name: "t_tp{tp}_{kind}"
  kind: a
  script: |-
    echo start
    run --tp {tp} --out {assets_dir}
products:
  - {tp: [1, 2], kind: [a, b]}
  - {tp: [4]}
"""
PLAIN_NAMES = ["t_tp1_a", "t_tp1_b", "t_tp2_a", "t_tp2_b", "t_tp4_a"]


@pytest.fixture
def plain(tmp_path):
    path = tmp_path / "my matrix.yaml"
    path.write_text(PLAIN)
    return path


def test_upstreams_file_gives_its_73_names_in_order(upstream):
    result = cli("matrix", "expand", upstream("matrix/MR-gpt.yaml"))
    assert result.out.splitlines() == upstream("matrix/MR-gpt.names.txt").read_text().split()
    assert "73 cases" in result.err


def test_upstreams_scripts_are_filled_in(upstream):
    cases = expand(upstream("matrix/MR-gpt.yaml"))
    first, reshard = cases[0]["script"], cases[-3]["script"]
    for text in ("TP_SIZE=2 ", "MAX_STEPS=50 ", 'VP_SIZE="" ', f"JOB_NAME={cases[0]['name']} ", "if [[ 0 == 1 ]]"):
        assert text in first
    assert "RESUME_OVERRIDE_TP_SIZE=1 RESUME_OVERRIDE_PP_SIZE=4" in reshard and "MAX_STEPS=100 " in reshard
    assert len({case["release"] for case in cases}) == 73


def test_rows_are_independent_and_the_last_key_runs_fastest(plain):
    cases = expand(plain)
    assert [case["name"] for case in cases] == PLAIN_NAMES
    assert cases[2]["script"] == "echo start\nrun --tp 2 --out ${PILOTHOUSE_OUTPUT_DIR}"
    assert "# t_tp4_a\necho start\nrun --tp 4 " in cli("matrix", "expand", plain, "--scripts").out


def test_nested_products_with_their_schedules(tmp_path):
    spec = {"name": "{test_case}_{environment}", "script": 'rm "${{HOME}}/x"; N={n_repeat}'}
    inner = [{"environment": ["dev", "lts"], "scope": ["mr", "github"]}, {"environment": ["old"], "scope": ["weekly"]}]
    path = write_matrix(tmp_path, spec, [{"test_case": ["a", "b"], "cadence": ["pr", "nightly"], "products": inner}])
    assert names(path) == ["a_dev", "a_lts", "b_dev", "b_lts", "a_old", "b_old"]
    assert names(path, "-k", "scope=github", "-k", "cadence=nightly", "-k", "a_") == ["a_dev", "a_lts"]
    assert expand(path)[0]["script"] == 'rm "${HOME}/x"; N=1'


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        (["tp2"], ["t_tp2_a", "t_tp2_b"]),
        (["*_b"], ["t_tp1_b", "t_tp2_b"]),
        (["t_tp4_a", "t_tp1_b"], ["t_tp1_b", "t_tp4_a"]),
        (["tp=1,4", "kind=a"], ["t_tp1_a", "t_tp4_a"]),
    ],
)
def test_filters_by_name_and_value(plain, filters, expected):
    assert names(plain, *(f"--filter={text}" for text in filters)) == expected


@pytest.mark.parametrize(
    ("text", "message"), [("tp=3", "none of the 5 cases"), ("kin=a", "did you mean kind"), ("zzz", "no case's name")]
)
def test_a_filter_that_matches_nothing_is_refused(plain, text, message):
    assert message in refused("expand", plain, "-k", text)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{'_vp'+str(vp) if vp else ''}|{none}|{on}", "_vp2|None|True"),
        ("""{none if none is not None else '""'}""", '""'),
        ("{none or vp == 2}{not on and 1}", "TrueFalse"),
        ("{vp * 4 // 3 - 1} {{x}} {'}'}", "1 {x} }"),
        ("{training.parallelism.pp + 1}", "9"),
        ("{100 if quoted else 50} {quoted + 1} {'_' + quoted} {quoted == '0'} {quoted != 0}", "50 1 _0 True False"),
        ("{1\xa0if on else 2}", "1"),
    ],
)
def test_expressions(template, expected):
    values = {"vp": 2, "none": None, "on": True, "quoted": "0", "training.parallelism.pp": 8}
    assert parse_template(template).text(values.__getitem__) == expected


@pytest.mark.parametrize(
    "field",
    [
        "{__import__('os').getcwd()}",
        "{open('x')}",
        "{len(kind)}",
        "{kind.upper()}",
        "{kind.__class__}",
        "{training.__class__}",
        "{''.join}",
        "{1 if True else open('x')}",
        "{str}",
        "{str(b'a', 'utf8')}",
        "{str(*kind)}",
        "{kind[0]}",
        "{[x for x in kind]}",
        "{(lambda: 1)()}",
        "{(x := 1)}",
        "{f'{kind}'}",
        "{9**9**9}",
        "{'a' * 999999999}",
        "{999999999999 * 999999999999}",
        "{'%999999999d' % 1}",
        "{1 // 0}",
        "{'a' + 1}",
        "{" + "-" * 900 + "1}",
        "{" + "1+" * 900 + "1}",
        "{}",
        "{tp",
        "tp}",
        "${HOME}",
    ],
)
def test_any_other_expression_is_refused_with_its_line(plain, field):
    plain.write_text(PLAIN.replace("--tp {tp} --out {assets_dir}", field))
    assert "my matrix.yaml, line 6: in script" in refused("expand", plain)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("_{kind}", "", "line 8: the name t_tp1 is a duplicate of one from line 8; put {kind} in the name"),
        ("[4]", "[2]", "line 9: the name t_tp2_a is a duplicate of one from line 8"),
        ("[4]", "[]", "line 9: tp has no values"),
        ("- {tp: [4]}", "- tp", "line 9: the row 'tp' is not a map"),
        ("- {tp: [4]}", "- {kind: [c]}", "line 2: in name (for the row on line 9), {tp} failed"),
        ("products:", "product:", "line 7: 'product' is not a key"),
        ("spec:", "format_version: 2\nspec:", "only 1 is known"),
        ("spec:", "specs:", "needs a `spec`"),
        ('"t_tp{tp}_{kind}"', "{tp}", "put quotes around"),
        ("t_tp{tp}", "{script}{name}", "name -> name is a circle"),
        ("t_tp{tp}", "\\e[2J{tp}", "printable"),
        ("kind: a", "kind: a\n  recipe: smoke", "a script or a recipe, and not both"),
        ("kind: a", "kind: .nan", "line 3: this value is not"),
        ("  kind: a", "\tkind: a", "indented with a tab"),
        ("kind: a", "kind: a\n  check.goldn: x", "did you mean check.golden?"),
        ("kind: a", "kind: a\n  check.resume: true", "need a recipe"),
        ("kind: a", "kind: a\n  check.tolerance: 0,05", "write 0.05, 0.5% or exact"),
        ("kind: a", "kind: a\n  check.floor: 95", "write it as 0.95 or 95%"),
        ("tp: [4]", "tp: [4], check.floor: [0.9]", "set check.throughput"),
    ],
)
def test_mistakes_are_refused_with_their_place(plain, old, new, message):
    plain.write_text(PLAIN.replace(old, new))
    assert message in refused("expand", plain)


def test_the_limit_of_cases_is_checked_before_any_is_built(tmp_path):
    spec, hundred = {"name": "{a}_{b}", "script": "true"}, list(range(100))
    assert len(load_matrix(write_matrix(tmp_path, spec, [{"a": hundred, "b": hundred}])).cases) == 10_000
    one_more = write_matrix(tmp_path, spec, [{"a": hundred, "b": hundred}, {"a": ["x"], "b": ["y"]}])
    assert "10,001 cases and the limit is 10,000" in refused("expand", one_more)
    endless = write_matrix(tmp_path, spec, [{f"k{i}": list(hundred) for i in range(50)}])
    assert "the limit is 10,000" in refused("expand", endless)


def test_templates_that_multiply_are_refused(tmp_path):
    spec = {"name": "{a}", "long": "x" * 90_000, "script": "{long}" * 10}
    assert "100,000,000 characters" in refused("expand", write_matrix(tmp_path, spec, [{"a": list(range(5000))}]))
    assert "1,000,000 characters" in refused(
        "expand", write_matrix(tmp_path, {**spec, "a": 1, "script": "{long}" * 99})
    )


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + PLAIN.encode(),
        PLAIN.replace("\n", "\r\n").encode(),
        PLAIN.encode("utf-16"),
        PLAIN.replace("[1, 2]", '["1", "2"]').replace("[4]", "4").encode(),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(plain, saved):
    clean = [(case["name"], case["script"]) for case in expand(plain)]
    plain.write_bytes(saved)
    assert [(case["name"], case["script"]) for case in expand(plain)] == clean


def test_invalid_layouts_are_listed_as_skipped(tmp_path):
    spec = {"recipe": "Llama31-405B-FP8-MX", "platform": "GB200", "training": {"steps": "20"}}
    rows = [{"training.parallelism.pp": [16, 7]}, {"check.reshard": {"tp": 3}, "name": "bad reshard"}]
    good, bad, reshard = expand(write_matrix(tmp_path, spec, rows))
    assert good["name"].endswith("_pp16") and good["skipped"] is None
    assert "pp=7" in bad["skipped"]
    assert reshard["skipped"].startswith("after the reshard") and "tp=3" in reshard["skipped"]


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        ({"training.paralelism.pp": 2}, [], "training.paralelism is not a value of this chart"),
        ({"pp": 2}, [], "did you mean training.parallelism.pp?"),
        ({"golden": "x.json"}, [], "did you mean check.golden?"),
        ({"gpus": 2, "workload.gpus": 4}, [], "set the same value"),
        ({"training.steps": 5}, ["--set", "training.steps=9"], "which products sweeps"),
        ({"check.reshard": {"tp": 1}}, [], "TP1 PP1 again"),
        ({"check.reshard": True}, [], "names no layout"),
        ({"check.resume": True, "training.steps": 1}, [], "no midpoint"),
        (
            {"reshard_tp_size": 2, "workload.arguments": [["model.tensor_model_parallel_size=1"]]},
            [],
            "check.reshard.tp=2",
        ),
    ],
)
def test_a_setting_that_would_be_dropped_is_refused(tmp_path, values, options, message):
    path = write_matrix(tmp_path, {"name": "one", "recipe": "smoke", "platform": "local"}, [values])
    error = refused("expand", path, *options)
    assert "m.yaml, line 6: case one: " in error and message in error


def test_tokens_are_masked(tmp_path):
    envs = [{"name": "MY_TOKEN", "value": "second-secret"}]
    spec = {"name": "a", "script": "true", "workload.hfToken": "first-secret", "workload.envs": envs}
    shown = str(expand(write_matrix(tmp_path, spec)))
    assert "MY_TOKEN" in shown and "-secret" not in shown


def test_the_405b_sweep_plans():
    cases = expand(ROOT / "matrices/a4x-405b-layouts.yaml")
    skipped = {case["name"]: case["skipped"] for case in cases if case["skipped"]}
    assert cases[0]["checks"] == ["throughput"] and cases[0]["name"] not in skipped
    assert "does not fit in memory" in skipped["405b_tp2_pp16_cp1_vp8"] and len(skipped) < len(cases) / 2


def test_release_names_are_legal_stable_and_unique():
    cases = ["A_b", "a-b", "a b", "9", "日本", "x" * 200 + "1", "x" * 200 + "2"]
    releases = [release_of(*key) for key in itertools.product(["m", "n"], cases, ["", "half", "reshard"])]
    assert len(set(releases)) == len(releases)
    assert all(re.fullmatch("[a-z][-a-z0-9]{0,38}[a-z0-9]", release) for release in releases)
    assert release_of("m", "A_b") == "a-b-c4b63c1d0e"  # a change would orphan the releases of a running matrix


@given(st.text(alphabet="{}'\" +*-/()[].,:=ab01\n\\strifelno_", max_size=30))
def test_any_template_gives_text_or_a_message(text):
    with contextlib.suppress(InputError):
        assert isinstance(parse_template(text).text({"a": 1, "b": "x"}.__getitem__), str)


KEYS = st.sampled_from(
    ["name", "script", "products", "a", "cadence", "training", "steps", "check", "artifacts", 1, None]
)
TREES = st.recursive(
    st.sampled_from([None, True, 1, 2.5, "", "x", "{a}", "{name}", "{training.steps}"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)


@given(spec=st.dictionaries(KEYS, TREES, max_size=3), products=st.lists(st.dictionaries(KEYS, TREES)) | TREES)
def test_any_document_gives_cases_or_a_message(tmp_path_factory, spec, products):
    path = tmp_path_factory.getbasetemp() / "fuzzed-matrix.yaml"
    path.write_text(yaml.safe_dump({"spec": {"script": "x", **spec}, "products": products}, sort_keys=False))
    with contextlib.suppress(InputError):
        found = [case.name for case in load_matrix(path).cases]
        assert found and len(set(found)) == len(found)
