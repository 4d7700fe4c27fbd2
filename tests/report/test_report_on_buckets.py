"""The real GCS client, against the emulator and against a loopback server."""

import gzip
import json
import re

import pytest
from gcp_storage_emulator.server import create_server
from google.auth.credentials import AnonymousCredentials
from google.cloud.storage import Client

from pilothouse.clients import storage
from pilothouse.clients.storage import client, open_storage
from pilothouse.status.checkpoints import complete_step, complete_steps
from support.checkpoint_folders import Trained
from support.commands import cli, free_port
from support.loopback_bucket import LoopbackBucket
from support.made_runs import CRASH, T0, headline_log, run_of, two_pods, write_attempt


def contents(root):
    return {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*") if path.is_file()}


@pytest.fixture
def runs(tmp_path):
    root = tmp_path / "bucket"
    write_attempt(root / "team/good run", two_pods(), range(1, 51))
    write_attempt(root / "team/good run 2", two_pods(), range(1, 9), "failed", at=T0 + 1000, failure=CRASH)
    (root / "team/good run/checkpoints/iter_0000020").mkdir(parents=True)
    (root / "team/good run/checkpoints/iter_0000020/0.distcp").write_text("weights")
    (root / "team/good run/summary.md").write_text("summary")
    (root / "saved.log.gz").write_bytes(gzip.compress(headline_log().encode()))
    return root


@pytest.fixture
def bucket(runs, monkeypatch):
    with LoopbackBucket(runs) as server:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)
        yield server


def test_the_emulators_bucket_reads_like_the_local_folder(runs, tmp_path, monkeypatch):
    port = free_port()
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{port}")
    with create_server("127.0.0.1", port, in_memory=True, default_bucket="runs"):
        client = Client(project="test", credentials=AnonymousCredentials())
        for name, data in contents(runs).items():
            client.bucket("runs").blob(name).upload_from_string(data)
        remote, local = (cli("report", f"{root}/team/good run/", "--json").json for root in ("gs://runs", runs))
        assert remote == local | {"location": "gs://runs/team/good run"}
        assert cli("report", "gs://runs/saved.log.gz", "--json").json["step_time_s"] == 62.53
        assert [run["status"] for run in cli("artifacts", "gs://runs/", "--json").json] == ["failed", "succeeded"]
        assert cli("artifacts", "gs://runs", "--all", "--fetch", tmp_path / "copy").code == 0
        assert "there is no bucket gs://absent" in cli("report", "gs://absent/run").err
    assert contents(tmp_path / "copy") == contents(runs)


def test_a_report_on_64_pods_takes_two_logs_one_start_and_the_exit_records(bucket, monkeypatch):
    monkeypatch.setattr("support.loopback_bucket.PAGE_SIZE", 70)
    pods = write_attempt(bucket.root / "big", run_of(), range(1, 51), seconds=62.53)
    bucket.extra = {"big/checkpoints/iter_0000020/0.distcp": b"weights", "big/pods/": b""}
    assert cli("report", "gs://runs/big", "--min-ratio", "0.95").code == 0
    needed = [pods[0] / "start.json", pods[0] / "log-000000.txt", pods[-1] / "log-000000.txt"]
    needed += [pod / "exit.json" for pod in pods]
    assert sorted(bucket.downloads) == sorted(str(path.relative_to(bucket.root)) for path in needed)
    tens = [f"big/pods/workload-00{n}" for n in range(7)]
    assert sorted(query["prefix"] for query in bucket.listings) == [
        "big/evaluation/",
        "big/phases/",
        "big/pods/",
        *tens,
    ]


def test_a_wide_folder_is_listed_whole_whatever_its_names(bucket):
    folders = [f"w-{n}" for n in (*range(25), 100, 1000)] + ["w-", "é", "other/deep"]
    for count in (0, 3, len(folders) - 2, len(folders)):
        names = ["w-1.txt", "z", *(f"{folder}/{name}" for folder in folders[:count] for name in ("a", "b/c"))]
        bucket.extra = {f"wide/pods/{name}": b"x" for name in names} | {"wide/pods-2/a": b"x"}
        found = open_storage("gs://runs/wide").walk_wide("pods")
        assert [file.path for file in found] == sorted(f"pods/{name}" for name in names)


def test_the_proxy_and_the_certificates_of_the_environment_are_used(bucket, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", bucket.url)  # which answers a proxy's requests too
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", "ours.pem")
    assert open_storage("gs://runs").read("team/good run/summary.md") == b"summary"
    assert client()._http.verify == "ours.pem"


def test_finding_one_checkpoint_opens_no_older_one(bucket):
    Trained(bucket.root / "saves", keep=-1).save(10, 20, 30).save(40, files=2)
    storage = open_storage("gs://runs/saves")
    assert [complete_step(storage, step) for step in (None, 30, 35, 40)] == [30, 30, None, None]
    assert {query["prefix"] for query in bucket.listings} == {"saves/", "saves/iter_0000030/", "saves/iter_0000040/"}
    assert complete_steps(storage) == [10, 20, 30]


def test_the_page_asks_for_no_more_than_the_text_does_and_names_the_nodes(bucket, tmp_path):
    for attempt, outcome in enumerate(("interrupted", "succeeded")):
        first, *_ = write_attempt(bucket.root / "big", run_of(), range(1, 9), outcome, at=T0 + 1000 * attempt)
        start = json.loads((first / "start.json").read_text())
        (first / "start.json").write_text(json.dumps(start | {"nodes": [f"node-{index}" for index in range(64)]}))
    cli("report", "gs://runs/big")
    for_text = sorted(bucket.downloads)
    bucket.downloads.clear()
    assert cli("report", "gs://runs/big", "--html", tmp_path / "page.html").code == 0
    assert sorted(bucket.downloads) == for_text
    assert (tmp_path / "page.html").read_text().count("node-62, node-63") == 1


@pytest.mark.parametrize("command", ["report", "diagnose", "compare"])
def test_a_long_read_shows_its_progress(bucket, monkeypatch, command):
    monkeypatch.setattr("pilothouse.cli.output.PROGRESS_S", 0.01)
    bucket.faults = {"log-": [503, 503]}  # the client waits before it tries again
    result = cli(command, "gs://runs/team" + "/good run" * (command != "compare"), "--json")
    assert result.json and re.search(r"reading the bucket: [1-9]\d* files listed, \d+ read", result.err)


def test_a_large_segment_is_read_in_ranges(bucket, monkeypatch):
    whole = cli("report", "gs://runs/team/good run", "--json").json
    monkeypatch.setattr("pilothouse.logs.segments._REMOTE_BLOCK_BYTES", 4000)
    assert cli("report", "gs://runs/team/good run", "--json").json == whole


def test_a_503_is_tried_again(bucket):
    bucket.faults = {"list": [503], "log-": [503]}
    data = cli("report", "gs://runs/team/good run", "--json").json
    assert (len(data["loss"]), data["warnings"], bucket.faults) == (50, [], {"list": [], "log-": []})


@pytest.mark.parametrize(
    ("location", "statuses", "code", "message"),
    [
        ("gs://runs/team/good run", [403], 1, "roles/storage.objectViewer"),
        ("gs://runs/team/good run", [401] * 9, 1, "application-default login"),
        ("gs://runs/team/good run", [503] * 99, 1, "HTTP 503"),
        ("gs://absent/run", [], 2, "there is no bucket gs://absent"),
        ("gs://runs/team/good", [], 2, "there is nothing at gs://runs/team/good"),
        ("gs://runs/team", [], 2, "pilothouse artifacts"),
    ],
    ids=["403", "401", "lasting 503", "no bucket", "no prefix", "above the runs"],
)
def test_a_bucket_that_cannot_be_read_gets_a_clear_message(bucket, monkeypatch, location, statuses, code, message):
    monkeypatch.setattr(storage, "RETRY_S", 0.3)
    bucket.faults = {"list": list(statuses)}
    result = cli("report", location)
    assert (result.code, message in result.err) == (code, True), result.err


@pytest.mark.parametrize(("status", "message"), [(403, "was refused (403)"), (404, "does not exist")])
def test_an_object_that_cannot_be_read_is_named_and_the_rest_is_reported(bucket, status, message):
    last_log = next((bucket.root / "team/good run").glob("pods/*-0001/*/log-*"))
    bucket.faults = {str(last_log.relative_to(bucket.root)): [status]}
    result = cli("report", "gs://runs/team/good run", "--json")
    assert (result.code, result.json["step_time_s"], result.json["loss"]) == (0, 10, {})
    assert f"log-000000.txt {message}" in result.err


def test_absent_credentials_get_a_clear_message(tmp_path, monkeypatch):
    # The client stops at a named key file that is absent, so it looks nowhere else and sends nothing.
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "absent.json"))
    result = cli("report", "gs://runs/team/good run")
    assert (result.code, "gcloud auth application-default login" in result.err) == (1, True)


def test_runs_are_listed_without_reading_a_log_or_listing_a_checkpoint(bucket):
    bucket.extra = {f"other-{number}/notes.txt": b"x" for number in range(10)}  # pages of folders
    listed = cli("artifacts", "gs://runs", "--json").json
    assert [(run["location"], run["status"], run["attempts"]) for run in listed] == [
        ("gs://runs/team/good run 2", "failed", 1),
        ("gs://runs/team/good run", "succeeded", 1),
    ]
    assert not [name for name in bucket.downloads if "log-" in name]
    assert not [query for query in bucket.listings if "checkpoints" in query.get("prefix", "")]
    assert "llama3_8b pretrain bf16 on 8 GB200 GPUs" in cli("artifacts", "gs://runs/team").out


def test_a_fetch_leaves_checkpoints_out_and_a_second_one_copies_nothing(bucket, tmp_path):
    argv = ("artifacts", "gs://runs/team/good run", "--fetch", tmp_path / "my copy", "--json")
    assert cli(*argv).json["copied"] == 7
    records = {name: data for name, data in contents(bucket.root / "team/good run").items() if "distcp" not in name}
    assert contents(tmp_path / "my copy") == records
    assert (cli(*argv).json["up_to_date"], len(bucket.downloads)) == (7, 7)


def test_only_picks_files_by_name(runs):
    listed = cli("artifacts", runs / "team", "--only", "exit.*", "--only", "*.md", "--json").json
    assert sorted(entry["path"].rpartition("/")[2] for entry in listed) == ["exit.json"] * 4 + ["summary.md"]
    assert "--all" in cli("artifacts", runs / "team", "--only", "*.distcp").err


def test_a_fetch_goes_on_past_a_failure_and_stays_inside_its_folder(bucket, tmp_path):
    bucket.faults = {"summary.md": [403]}
    bucket.extra = {"team/good run/pods/../../outside.txt": b"x"}
    result = cli("artifacts", "gs://runs/team/good run", "--fetch", tmp_path / "copy")
    assert (result.code, result.err.count("error:"), len(contents(tmp_path / "copy"))) == (1, 2, 6)
    assert not (tmp_path / "outside.txt").exists()


def test_a_folder_is_not_fetched_onto_itself(runs):
    assert cli("artifacts", runs, "--fetch", runs).code == 2
