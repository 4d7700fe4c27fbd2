import shlex

import pytest

from support.commands import cli


def test_json_of_the_headline_run():
    result = cli("plan", "--json", "--tokens", "15T")
    plan = result.json
    assert (result.code, plan["valid"], plan["problems"]) == (0, True, [])
    assert [plan["layout"][name] for name in ("tp", "pp", "cp", "vp", "ep", "dp")] == [4, 16, 1, 8, 1, 4]
    assert plan["memory"]["peak_bytes"] == sum(plan["memory"]["parts_bytes"].values())
    assert plan["estimate"]["train_time_s"] == pytest.approx(15e12 / (783 * 256))
    assert plan["estimate"]["gpu_hours"] == pytest.approx(15e12 / 783 / 3600)
    assert (plan["estimate"]["basis"], plan["estimate"]["cost_usd"]) == ("published", None)
    assert plan["estimate"]["low"] < 783 < plan["estimate"]["high"]
    memory = plan["memory"]
    assert [rank["pipeline_rank"] for rank in memory["ranks"]] == [*range(16)]
    assert max(rank["reserved_bytes"] for rank in memory["ranks"]) == memory["reserved_bytes"] > memory["peak_bytes"]


def test_the_price_comes_from_the_option_or_else_from_the_site_file(tmp_path, monkeypatch):
    (tmp_path / "pilothouse").mkdir()
    (tmp_path / "pilothouse/site.yaml").write_text("\ufeffprice: $2.50\r\n")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.delenv("PILOTHOUSE_SITE")
    site, own = (cli("plan", "--json", "--tokens", "1T", *words).json["estimate"] for words in ([], ["--price", "10"]))
    assert (
        own["cost_usd"] == pytest.approx(4 * site["cost_usd"]) == pytest.approx(10 * 288 * 24 * own["days"], rel=1e-4)
    )
    assert "at $2.5 a GPU-hour" in cli("plan").out


@pytest.mark.parametrize(
    ("text", "message"),
    [("price: 4,25", "write 4.25"), ("prize: 4", "did you mean price?"), ("- 4", "holds a list"), (None, "site.yaml")],
)
def test_a_faulty_site_file_is_named(text, message, tmp_path, monkeypatch):
    if text:
        (tmp_path / "site.yaml").write_text(text)
    monkeypatch.setenv("PILOTHOUSE_SITE", str(tmp_path / "site.yaml"))
    result = cli("plan")
    assert (result.code, message in result.err, str(tmp_path) in result.err) == (2, True, True)


@pytest.mark.parametrize("words", [["--model", "nemotron4_15b"], ["llama3-70b-fp8cs", "--set", "training.fsdp=false"]])
def test_a_run_that_the_engine_cannot_build_gets_an_estimate_and_is_still_refused(words):
    result = cli("plan", *words, "--json", "--suggest")
    assert (result.code, result.json["valid"], result.json["suggestions"]) == (1, False, [])
    assert result.json["estimate"]["tokens_per_s_per_gpu"] > 0
    refused = cli("render", *words, "--set", "checks.layout=false")
    assert refused.code == 2 and result.json["problems"][0] in refused.err


def test_the_table_shows_memory_placement_and_a_labelled_estimate():
    out = cli("plan", "--tokens", "1e12").out
    for words in ("TP4 PP16 VP8 DP4", "[####", "activations", "4 slices of 16", "8 nodes idle", "across racks: PP16"):
        assert words in out
    assert "estimated 783 tokens/s/GPU" in out
    assert "57.7 days and 354,761 GPU-hours" in out


@pytest.mark.parametrize("gpus", [100, 130])
def test_an_impossible_gpu_count_is_an_invalid_plan_and_not_bad_input(gpus):
    result = cli("plan", "llama31-405b-fp8mx", "--gpus", gpus, "--json")
    assert (result.code, result.json["valid"]) == (1, False)
    assert all("128" in problem for problem in result.json["problems"])
    assert (result.json["layout"]["dp"], result.json["memory"]["peak_bytes"]) == (None, None)


def test_printed_flags_can_be_pasted_and_an_invalid_plan_still_gets_them():
    result = cli("plan", "--gpus", 64, "--suggest", "--top", 2, "--tokens", "500B")
    assert result.code == 0
    assert "The plan is not valid." in result.out
    assert "GPU-hours" in result.out
    flags = [shlex.split(line)[1:] for line in result.out.splitlines() if line[1:].startswith(": --set")]
    assert len(flags) == 2
    for own in ([], ["--gpus", 64]):
        pasted = cli("plan", *own, *flags[0], "--json")
        assert (pasted.code, pasted.json["gpus"]) == (0, 64)


def test_suggestions_in_json_are_best_first():
    found = cli("plan", "--gpus", 4096, "--suggest", "--json").json["suggestions"]
    rates = [one["estimate"]["tokens_per_s_per_gpu"] for one in found]
    assert len(rates) == 5
    assert rates == sorted(rates, reverse=True)


def test_with_nothing_to_suggest_it_fails_and_names_a_gpu_count_that_works():
    result = cli("plan", "--gpus", 130, "--suggest")
    assert result.code == 1
    assert "try --gpus 128" in result.out


def test_platform_local_has_no_memory_verdict():
    result = cli("plan", "llama3-70b-bf16", "--platform", "local", "--json")
    assert (result.code, result.json["memory"]["verdict"]) == (0, None)


def test_smoke_on_gpus_fits():
    result = cli("plan", "smoke")
    assert result.code == 0
    assert "0%, fits" in result.out


def test_the_custom_engine_has_only_to_fill_its_nodes():
    custom = ("plan", "--set", "training.engine=custom", "--set", "workload_launcher=train", "--gpus")
    valid = cli(*custom, 100, "--json")
    assert (valid.code, valid.json["layout"]["tp"], valid.json["placement"]["slice_size"]) == (0, None, 5)
    invalid = cli(*custom, 130, "--suggest")
    assert invalid.code == 1
    assert "set workload.gpus to 128 or 132" in invalid.out
    assert "nothing to suggest" in invalid.out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--tokens", "lots"], "write 15T"),
        (["--price", "0"], "above 0"),
        (["--price", "nan"], "write 4.25"),
        (["--top", "3"], "add --suggest"),
        (["--gpus", "0"], "gpus"),
        (["--set", "training.parallelism.tpp=2"], "tpp"),
        (["no-such-recipe"], "no recipe"),
    ],
)
def test_bad_input_exits_2_with_nothing_on_stdout(words, message):
    result = cli("plan", "--json", *words)
    assert (result.code, result.out) == (2, "")
    assert message in result.err


def test_a_ramp_of_the_batch_that_the_trainer_would_ignore_is_not_planned():
    result = cli("plan", "llama3-8b-bf16", "--set", r"workload.arguments={train.rampup_batch_size=[8\,8\,100]}")
    assert result.code != 0 and "train.rampup_batch_size" in result.out + result.err
