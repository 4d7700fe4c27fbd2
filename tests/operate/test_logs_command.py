import dataclasses

import pytest
from gcp_storage_emulator.server import create_server
from google.auth.credentials import AnonymousCredentials
from google.cloud import storage
from hypothesis import given
from hypothesis import strategies as st
from operate_rig import FakeRun, as_one_jobset, rendered, script

from pilothouse.logs.live import Cursor
from pilothouse_pod.records import jsonform
from pilothouse_pod.records.artifact_format import Exit, Start, StartId, timestamp
from support.commands import cli, free_port
from support.proxy import Proxy

HEADLINE = ("queue=a4x", "artifacts.bucket=logs")
FAILED = {"terminated": {"exitCode": 1}}


@pytest.fixture
def proxy(apiserver):
    with Proxy(apiserver) as server:
        yield server


@pytest.fixture
def start_run(apiserver, namespace, proxy):
    def start(*sets):
        run = FakeRun(apiserver, namespace, rendered(*sets))
        run.kubeconfig = proxy.kubeconfig
        run.admit()
        return run

    return start


@pytest.fixture(scope="module")
def emulator():
    port = free_port()
    with create_server("127.0.0.1", port, in_memory=True, default_bucket="logs"):
        yield f"http://127.0.0.1:{port}"


@pytest.fixture
def upload(emulator, monkeypatch):
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", emulator)
    bucket = storage.Client(project="test", credentials=AnonymousCredentials()).bucket("logs")
    for blob in bucket.list_blobs():
        blob.delete()
    return lambda files: [bucket.blob(f"x/{name}").upload_from_string(data) for name, data in files.items()]


def stored(index, *lines, attempt=1, uid="", end=None, stage="workload", run=None):
    """The files of one start of a pod."""
    at, run = 1e9 + 100 * attempt, run or rendered(*HEADLINE).run
    start = Start(pod=f"p{index}", node=f"n{index}", stage=stage, index=index, started_at=at, run=run, jobset_uid=uid)
    files = {
        "start.json": jsonform.dump(start),
        "log-000000.txt": "".join(f"{timestamp(at)} {x}\n" for x in lines).encode(),
    }
    if end:
        files["exit.json"] = jsonform.dump(Exit(code=0, finished_at=at, **end))
    return {f"{StartId(at, stage, index, f'job{attempt}', 'pod').folder}/{name}": data for name, data in files.items()}


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def test_the_default_is_the_pod_that_prints_the_loss_and_any_other_can_be_named(start_run, proxy):
    run = start_run(*HEADLINE)
    for index in (0, 63):
        run.pod(index)
        proxy.write(f"x-workload-0-{index}-r0", "first", f"pod {index}")
    result = run.cli("logs", "x")
    assert result.out == "first\npod 63\n" and "x-workload-0-63-r0 on node-63" in result.err
    for node in ("0", "node-0", "x-workload-0-0-r0"):
        assert run.cli("logs", "x", "--node", node, "--tail", 1).out == "pod 0\n"
    assert run.cli("logs", "x", "--tail", 1, "--timestamps").out == "2026-01-01T00:00:00.000000001Z pod 63\n"


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (("x", "--node", "64"), "nodes 0 to 63"),
        (("x", "--node", "a,b=c"), "neither an index nor a name"),
        (("x", "--stage", "import"), "use one of workload"),
        (("gone",), "gs://BUCKET/NAME"),
        (("no/such/folder",), "does not exist"),
    ],
)
def test_bad_input_names_the_way_out(start_run, words, expected):
    result = start_run(*HEADLINE).cli("logs", *words)
    assert result.code == 2 and expected in result.err


def test_a_log_cannot_drive_the_terminal(start_run, proxy):
    run = start_run(*HEADLINE)
    run.pod(63)
    proxy.write("x-workload-0-63-r0", "\x1b[31mred\x1b[0m\tand \x1b]0;title\x07 \udcff")
    assert run.cli("logs", "x").out == "red\tand  ]0;title  \ufffd\n"


def test_follow_crosses_a_cut_connection_and_a_restart_without_repeating_a_line(start_run, proxy):
    run = start_run(*HEADLINE)
    first = run.pod(63)
    proxy.write("x-workload-0-63-r0", "old", "one", "same")

    def restart():
        run.restarts = 1
        run.stages(workload="active")
        run.pod(63)
        proxy.write("x-workload-0-63-r1", "again", "and", "more", second=9)

    def finish():
        proxy.write("x-workload-0-63-r1", "last", second=10)
        run.end()

    left = script(proxy, lambda: proxy.write("x-workload-0-63-r0", "same"), lambda: run.remove(first), restart, finish)
    result = run.cli("logs", "x", "-f", "--tail", 2)
    assert (result.code, left) == (0, [])
    assert result.out.split() == ["one", "same", "same", "again", "and", "more", "last"]
    assert "restart 1" in result.err and "Completed" in result.err


@given(st.lists(st.integers(0, 3), max_size=12).map(sorted), st.lists(st.integers(0, 12)).map(sorted))
def test_wherever_a_log_is_cut_each_line_comes_once(seconds, cuts):
    log = [f"2026-01-01T00:00:0{second}.5Z {number}" for number, second in enumerate(seconds)]
    cursor, shown = Cursor(), []
    for cut in [*cuts, len(log)]:
        served = [line.encode() for line in log[:cut] if line[:19] >= cursor.since[:19]]
        shown += [int(text) for _, text in cursor.new_lines(iter(served))]
    assert shown == list(range(len(log)))


def test_follow_goes_through_the_stages_of_one_jobset(apiserver, namespace, proxy):
    manifests = rendered(*HEADLINE, recipe="llama4-maverick-sft")
    run = FakeRun(apiserver, namespace, manifests, jobsets=[as_one_jobset(manifests)])
    run.kubeconfig = proxy.kubeconfig
    run.admit()

    def begin(stage, *done):
        run.stages(**dict.fromkeys(done, "succeeded"), **{stage: "ready"})
        run.pod(0, stage=stage)
        proxy.write(f"x-{stage}-0-0-r0", stage)

    begin("import")
    script(
        proxy, lambda: begin("data", "import"), lambda: begin("train", "import", "data"), lambda: run.remove(run.jobset)
    )
    result = run.cli("logs", "x", "-f")
    assert result.out.split() == ["import", "data", "train"] and "x was deleted" in result.err


def test_an_init_container_that_failed_is_shown(start_run, proxy):
    run = start_run(*HEADLINE)
    run.pod(63, "Failed", init=FAILED)
    proxy.write("x-workload-0-63-r0", "no space left", container="nccl-plugin-installer")
    assert run.cli("logs", "x").out == "no space left\n"


def test_a_run_that_was_never_admitted_says_why_it_has_no_logs(start_run):
    run = start_run(*HEADLINE)
    run.queue(QuotaReserved=[False, "Inadmissible", "LocalQueue a4x doesn't exist"])
    result = run.cli("logs", "x")
    assert result.code == 1 and "no logs yet" in result.err and "LocalQueue a4x" in result.err


def test_the_bucket_stands_in_for_pods_that_are_gone_and_for_a_deleted_release(start_run, upload):
    run = start_run(*HEADLINE)
    run.end("Failed", "ReachedMaxRestarts")
    upload(
        stored(63, "earlier", uid=run.uid) | stored(63, "loss", attempt=2, uid=run.uid) | stored(0, "zero", attempt=2)
    )
    assert run.cli("logs", "x").out == run.cli("logs", "x", "-f").out == cli("logs", "gs://logs/x/").out == "loss\n"
    assert run.cli("logs", "x", "--attempt", 1).out == "earlier\n"
    assert run.cli("logs", "x", "--node", "n0").out == "zero\n"


def test_an_earlier_releases_log_is_not_passed_off_as_this_ones(start_run, upload):
    upload(stored(63, "old", uid="another"))
    result = start_run(*HEADLINE).cli("logs", "x")
    assert (result.code, result.out) == (1, "") and "no log of this release" in result.err


def test_without_a_bucket_the_pod_that_failed_is_shown(start_run, proxy):
    run = start_run("queue=a4x")
    run.pod(17, "Failed", state=FAILED)
    proxy.write("x-workload-0-17-r0", "Xid 79")
    run.end("Failed", "ReachedMaxRestarts")
    result = run.cli("logs", "x")
    assert result.out == "Xid 79\n" and "showing the pod that failed" in result.err


def test_a_folder_gives_its_tail_however_long_the_lines(tmp_path):
    write(tmp_path / "my run", stored(63, "a", "b" * 9000, "c" * 9000))
    assert cli("logs", tmp_path / "my run", "--tail", 2).out.split() == ["b" * 9000, "c" * 9000]
    assert cli("logs", tmp_path / "my run", "--tail", 0).out == ""
    assert "attempts 1 to 1" in cli("logs", tmp_path / "my run", "--attempt", 2).err
    assert "holds no pod logs" in cli("logs", tmp_path).err


def test_a_folder_knows_its_stages_and_a_missing_last_pod(tmp_path):
    run = rendered(*HEADLINE, recipe="llama4-maverick-sft").run
    write(tmp_path, stored(0, "import", stage="import", run=run) | stored(1, "one", stage="train", attempt=2, run=run))
    result = cli("logs", tmp_path)
    assert result.out == "one\n" and "node 0, which prints the loss, wrote no log" in result.err
    assert cli("logs", tmp_path, "--stage", "import").out == "import\n"
    assert "stage data has not started" in cli("logs", tmp_path, "--stage", "data").err


def test_following_a_folder_crosses_a_restart(tmp_path, monkeypatch):
    run = rendered(*HEADLINE).run
    run = dataclasses.replace(run, stages=(dataclasses.replace(run.stages[0], nodes=1),))
    acts = [
        stored(0, "one", run=run),
        stored(0, "one", "two", run=run, end={"outcome": "failed", "will_restart": True}),
        stored(0, "three", run=run, attempt=2),
        stored(0, "three", "four", run=run, attempt=2, end={"outcome": "succeeded"}),
    ]
    monkeypatch.setattr("pilothouse.logs.stored.time.sleep", lambda _: write(tmp_path, acts.pop(0)))
    assert cli("logs", tmp_path, "-f").out.split() == ["one", "two", "three", "four"]
