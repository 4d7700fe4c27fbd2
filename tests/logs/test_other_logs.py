"""Steps, sizes and ends in logs that other trainers, schedulers and collectors wrote."""

# ruff: noqa: E501

import csv
import io
import json
import re

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from pilothouse.logs import cloud
from pilothouse.logs.endings import MARKERS
from pilothouse.logs.trainers import EventReader
from pilothouse.report.build import report_for
from pilothouse.report.trace import Trace
from pilothouse.status.diagnosis.advice import OTHER, SLURM, for_cluster
from pilothouse.status.diagnosis.diagnose import diagnose_path
from pilothouse_pod.records.artifact_format import timestamp
from pilothouse_pod.telemetry.failures import failure_of
from pilothouse_pod.telemetry.signatures import IN_LOGS
from support.commands import cli
from support.made_runs import T0, bridge_line, headline_log, run_of, step_time_line

OOM = "[rank3]: torch.OutOfMemoryError: CUDA out of memory."


@pytest.fixture
def log(tmp_path):
    def write(*lines, name="run.log"):
        (tmp_path / name).write_text("".join(f"{line}\n" for line in lines))
        return str(tmp_path / name)

    return write


def mllog(seconds, key, value=None, **metadata):
    return ":::MLLOG " + json.dumps(
        {"time_ms": (T0 + seconds) * 1000, "key": key, "value": value, "metadata": metadata}
    )


def timed(seconds, **metadata):
    return mllog(seconds, "tracked_stats", {"train_step_time": 2.0, "reduced_train_loss": 3.0}, **metadata)


STEPS = range(1, 31)
BEGIN = [mllog(0, "global_batch_size", 64), mllog(0, "max_sequence_length", 100), mllog(0, "block_start")]
# Each is 30 steps of 64 samples in 2 s.
FORMATS = {
    "any order": [f"lm_loss: 3.0 | GBS: 64 | iteration {n}/50 | step time: 2000 ms" for n in STEPS],
    "GPT-NeoX": [f" samples/sec: 32.0 | iteration {n:8}/      50 | elapsed time per iteration (ms): 2000.0 | lm_loss: 3.0E+00 | consumed samples: {64 * n} |" for n in STEPS],
    "instant and mean": [f"[INFO] : iteration {n}/ 50 | elapsed time per iteration (ms): 2000.0/2712.7 | global batch size: 64 | lm loss: 3.0E+00 | z_loss: 1.0E-02 |" for n in STEPS],
    "Lightning's bar": [f"Epoch 0: : 8%|#| {n}/50 [00:31<00:00, 2.00s/it, reduced_train_loss=3.000, global_step={n - 1}.0, consumed_samples={64 * n:.3g}]" for n in STEPS] ,
    "torchtitan": ["INFO - with local batch size 1, global batch size 64, total steps 50", *(f"[titan] {timestamp(T0 + 2 * n)} - root - INFO - step: {n:2}  loss:  3.0  tps: 7,282" for n in STEPS for _ in "ab")],
    "Automodel": ["  global_batch_size: 64", *(f"{timestamp(T0 + 2 * n)} | INFO | step {n} | epoch 0 | loss 3.0000 | grad_norm 1.0" for n in STEPS), "[val] step 30 | loss 9.0"],
    "MLPerf, in samples": [*BEGIN, *(timed(2 * n, step=64 * n) for n in STEPS)],
    "MLPerf, in steps": [*BEGIN, *(timed(2 * n, step=n - 1) for n in STEPS)],
    "MLPerf, now and then": [*(timed(2 * n, step=n - 1, samples_count=64 * n) for n in STEPS[4::5]), mllog(61, "tracked_stats", {"train_step_time": 9.0}, samples_count=64)],
    "MLPerf, losses": [*BEGIN, *(mllog(2 * n, "train_loss", 3.0, samples_count=64 * n) for n in STEPS[4::5])],
    "MLPerf, blocks of tokens": [*BEGIN, *(line for n in (10, 20, 30) for line in (mllog(3 * n - 10, "block_stop"), mllog(3 * n, "eval_accuracy", 2.5, epoch_num=6400 * n), mllog(3 * n, "block_start")))],
}  # fmt: skip


@pytest.mark.parametrize("name", FORMATS)
def test_a_trainers_steps_are_read(log, name):
    report = report_for(log(*FORMATS[name]))
    assert (report.speed.step_time_s, report.steps.numbers[-1], report.history.attempts[0].batch) == (2, 30, 64)
    assert (report.final_loss, report.final_validation_loss) in ((3, None), (3, 9), (None, 2.5))
    assert report.status == "running"


PIECES = [
    piece for lines in FORMATS.values() for line in lines[:4] for piece in (line + "\n", *re.split(r"(?<=[:=])", line))
]


@given(st.lists(st.sampled_from([*PIECES, "0", "-1", "nan", "1e99", "9" * 400, "\n", "null", "NaN"]), max_size=30))
def test_any_mixture_of_formats_gives_only_sound_steps(pieces):
    chunk, trace = "".join(pieces).encode() + b"\n", Trace()
    trace.read(chunk, EventReader().locate(chunk))
    assert all(number >= 0 for number in trace.steps.numbers) and all(0 <= s < 1e9 for s in trace.steps.seconds)


@pytest.mark.parametrize(
    "header",
    [
        "  global_batch_size ............................... 3072",
        "  global_batch_size: 3072\n  eval_global_batch_size: 8",
        "+ torchrun pretrain_gpt.py --global-batch-size 3072 --seq-length 8192",
        'DLLL {"step": "PARAMETER", "data": {"cfg/global_batch_size": 3072}}',
    ],
)
def test_a_batch_size_above_the_steps_wins_over_the_recipes(log, header):
    report = report_for(log(header, *[step_time_line(62.53)] * 30), run_of())
    assert round(report.speed.tokens_per_s_per_gpu) == 2 * 786
    assert "3072, is used in place of 1536" in report.warnings[-1]


def test_so_do_the_logs_own_gpus_and_sequence_length(log):
    report = report_for(
        log("using world size: 512, data-parallel size: 8", "  seq_length ..... 4096", headline_log()), run_of()
    )
    assert round(4 * report.speed.tokens_per_s_per_gpu) == 786
    assert ["sequence length" in report.warnings[0], "GPUs, 512" in report.warnings[1]] == [True, True]


@pytest.mark.parametrize("field", [True, False], ids=["field", "consumed samples"])
def test_only_the_steps_after_a_ramp_up_of_the_batch_are_measured(log, field):
    lines, samples = [], 0
    for step in range(1, 51):
        batch = 384 if step < 40 else 1536
        samples += batch
        shown = f"global batch size: {batch}" if field else f"consumed samples: {samples}"
        lines.append(f" iteration {step}/ 50 | {shown} | elapsed time per iteration (s): {62.53 * batch / 1536} |")
    assert round(report_for(log(*lines), run_of()).speed.tokens_per_s_per_gpu) == 786


CANCELLED = "slurmstepd: error: *** JOB 12 ON n1 CANCELLED AT 2026-03-04T10:15:00 {}***".format
ENDS = {
    "srun: error: n7: tasks 0-3: Out Of Memory": "host_out_of_memory",
    "slurmstepd: error: Detected 2 oom-kill event(s) in step 1.0 cgroup.": "host_out_of_memory",
    "slurmstepd: error: Exceeded job memory limit at some point.": "host_out_of_memory",
    "=>> PBS: job killed: mem 9kb exceeded limit 8kb": "host_out_of_memory",
    "srun: error: Node failure on n7": "node_failed",
    CANCELLED("DUE TO NODE FAILURE, SEE SLURMCTLD LOG FOR DETAILS "): "node_failed",
    CANCELLED("DUE TO TIME LIMIT "): "time_limit",
    "salloc: Job 12 has exceeded its time limit and its allocation has been revoked.": "time_limit",
    "TERM_RUNLIMIT: job killed after reaching LSF run time limit.": "time_limit",
    CANCELLED("DUE TO PREEMPTION "): "preempted",
    "TERM_PREEMPT: job killed after preemption.": "preempted",
    "Message: Job was active longer than specified deadline": "time_limit",
    "Reason:    DeadlineExceeded": "time_limit",
    "Message: Preempted in order to admit critical pod": "preempted",
    "run-0-0-abcde   0/1   Evicted   0   9m": "preempted",
    "Message: Pod was terminated in response to imminent node shutdown.": "preempted",
    "[exiting program after receiving SIGTERM.] datetime: 2026-03-04 10:15:00": "terminated",
    "[exiting program after 1190.5 minutes] datetime: 2026-03-04 10:15:00": "stopped_early",
    mllog(0, "run_stop", status="aborted"): "stopped_early",
    "srun: error: n7: task 3: Exited with exit code 1": "unrecognised",
    CANCELLED("DUE TO TASK FAILURE "): "unrecognised",
    "Warning BackoffLimitExceeded job-controller Job has reached the specified backoff limit": "unrecognised",
    CANCELLED(""): "cancelled",
    "TERM_OWNER: job killed by owner.": "cancelled",
    "[after training is done] datetime: 2026-03-04 10:15:00": None,
    " validation loss at the end of training for val data | lm loss value: 5.7E+00 |": None,
    "`Trainer.fit` stopped: `max_steps=10` reached.": None,
    "[titan] 2026-05-18 16:04:46,338 - root - INFO - Training completed": None,
    mllog(0, "run_stop", status="success"): None,
}


@pytest.mark.parametrize(("line", "marker"), [*zip(ENDS, MARKERS, strict=True)], ids=range(len(ENDS)))
def test_report_and_diagnose_go_by_each_end_marker(log, line, marker):
    path = log(bridge_line(1), line, *["cleaning up"] * 9)
    found = diagnose_path(path).to_json()
    assert (found["status"], found["cause"], report_for(path).status) == (marker.status, ENDS[line], marker.status)
    assert diagnose_path(log(line, bridge_line(1))).status == "unfinished"  # the run was started again


HUNG, LIMIT = (
    "[Rank 3] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9)",
    CANCELLED("DUE TO TIME LIMIT "),
)
LOST, KILLED = "[rank1]: RuntimeError: Connection reset by peer", "srun: error: n7: task 3: Killed"


@pytest.mark.parametrize(
    ("lines", "cause", "node"),
    [
        ([OOM, CANCELLED("")], "gpu_out_of_memory", None),
        ([OOM, LIMIT], "gpu_out_of_memory", None),
        ([HUNG, LIMIT], "collective_timeout", None),
        ([LOST, CANCELLED("")], "peer_connection_lost", None),
        ([LIMIT, LOST, KILLED], "time_limit", None),
        ([CANCELLED(""), KILLED], "cancelled", None),
        ([CANCELLED(""), "[exiting program after receiving SIGTERM.]", LIMIT], "time_limit", None),
        ([LOST, KILLED, "srun: error: n7: task 3: Out Of Memory"], "host_out_of_memory", "n7"),
        (["[after training is done] datetime: 1", LIMIT], None, None),
        (["[after training is done] datetime: 1", OOM], "gpu_out_of_memory", None),
        (["Training completed"], None, None),
    ],
)
def test_a_marker_gives_way_only_to_a_failure_that_came_first(log, lines, cause, node):
    found = diagnose_path(log(bridge_line(1), *lines)).to_json()
    assert (found["cause"], found["node"]) == (cause, node)


@pytest.mark.parametrize(
    "line",
    [
        "mylib.cc:31] Check failed: shard < count",
        "launch.sh: line 9:  77 Aborted                 (core dumped) python train.py",
        "2026-03-04 10:15:00,000 - loader - ERROR - shard 7 is corrupt",
        "n1:7:9 [0] misc/new.cc:12 NCCL WARN something new went wrong",
        '  File "/opt/train.py", line 9, in <module>',
        "terminate called without an active exception",
    ],
)
def test_a_log_that_ends_on_an_unknown_error_quotes_it(log, line):
    frames = [] if "File" in line else ["frame #0: <unknown function> + 0x1000 (0x7f0000001000 in /lib/a.so)"] * 20
    found = diagnose_path(log(bridge_line(1), line, *frames)).to_json()
    assert (found["status"], found["cause"], found["line"], found["evidence"] in line) == (
        "failed",
        "unrecognised",
        2,
        True,
    )


@pytest.mark.parametrize(
    "line",
    ["  error_injection_rate: 0", "WARNING: the upload failed", "3 passed, 0 failed", "relative error: 0.003", "see /logs/error.log", "upload failed, retrying"],
)  # fmt: skip
def test_but_not_one_that_only_has_the_word(log, line):
    assert diagnose_path(log(bridge_line(1), line)).status == "unfinished"


def test_advice_for_slurm_takes_the_node_out_in_slurms_way(log):
    found = diagnose_path(log("n7:1:2 [0] NCCL WARN NET/IB : Got async event : port error", "srun: Terminating job"))
    assert "`sbatch --exclude=n7`" in found.to_json()["advice"]


@pytest.mark.parametrize("cluster", [SLURM, OTHER])
def test_no_advice_for_another_cluster_is_empty_or_names_what_only_ours_has(cluster):
    for signature in IN_LOGS:
        advice = for_cluster(failure_of(signature, ""), cluster).advice
        assert advice and not re.search(r"quarantine|keeper|Google|GKE|gIB|kubectl|gcsfuse|\{", advice), signature.cause


def entries():
    """Newest first, as Logs Explorer gives them. Pod 1 fails, and pod 0 echoes it."""
    lines = [(1, bridge_line(step)) for step in range(1, 31)]
    lines += [
        (1, '[rank3]: Traceback (most recent call last):\n[rank3]:   File "a, b.py", line 1, in f\n' + OOM),
        (0, LOST),
    ]
    return [
        {
            "insertId": str(number),
            "labels": {"compute.googleapis.com/resource_name": f"gke-a4x-{pod}"},
            "resource": {"labels": {"container_name": "workload", "pod_name": f"run-workload-0-{pod}-abcde"}},
            **({"textPayload": text + "\n"} if number % 5 else {"jsonPayload": {"message": text}}),
            "timestamp": timestamp(T0 + number),
        }
        for number, (pod, text) in enumerate(lines)
    ][::-1]


def as_csv(records, delimiter=","):
    def flat(tree, path=()):
        for key, value in tree.items():
            name = (*path, f'"{key}"' if "/" in key else key)
            yield from flat(value, name) if isinstance(value, dict) else [(".".join(name), value)]

    rows, text = [dict(flat(record)) for record in records], io.StringIO()
    writer = csv.DictWriter(text, sorted({name for row in rows for name in row}), delimiter=delimiter)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


EXPORTS = {
    "array": lambda records: json.dumps(records, indent=2),
    "array on one line": json.dumps,
    "a sink's lines, in no order": lambda records: "\n".join(map(json.dumps, records[::2] + records[1::2])),
    "CSV": as_csv,
    "CSV from a spreadsheet": lambda records: (
        "\ufeffsep=;\n" + as_csv(records, ";").replace("textPayload", "Text Payload")
    ),
    "pasted": lambda records: f"From Tuesday:\n```json\n{json.dumps(records, indent=1)}\n```",
    "YAML": lambda records: yaml.safe_dump_all(records, explicit_start=True),
}


@pytest.mark.parametrize("form", EXPORTS)
def test_an_export_from_cloud_logging_reads_like_the_pods_logs(log, form):
    path = log(EXPORTS[form](entries()), name="downloaded-logs")
    found, report = cli("diagnose", path, "--json").json, cli("report", path, "--json").json
    assert [found[key] for key in ("cause", "pod", "node", "echoes")] == [
        *("gpu_out_of_memory", "run-workload-0-1-abcde", "gke-a4x-1", 1)
    ]
    assert (report["step_time_s"], len(report["loss"]), len(report["attempts"])) == (62.53, 30, 1)
    assert (report["failure"]["cause"], report["failure"]["node"]) == ("gpu_out_of_memory", "gke-a4x-1")


def test_an_export_of_one_line_may_pass_the_limit_of_a_line(log):
    padding = [{"textPayload": "x" * 100_000, "timestamp": timestamp(T0 + 5)}] * 12
    assert len(report_for(log(json.dumps(padding + entries()))).steps) == 30


def test_a_damaged_deep_or_large_export_is_named(log, monkeypatch):
    text = json.dumps(entries(), indent=2)
    assert "cut short or damaged; only its first 31" in cli("diagnose", log(text[:-50])).err
    for deep in ('[{"textPayload": ' + "[" * 100_000, "insertId: a\ntextPayload: " + "[" * 100_000):
        assert "damaged export" in cli("diagnose", log(deep)).err
    monkeypatch.setattr(cloud, "MAX_EXPORT_BYTES", 1000)
    assert "gcloud logging read" in cli("report", log(text)).err
