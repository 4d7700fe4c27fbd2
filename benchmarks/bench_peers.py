"""Pod 0 of 2,000, when all fail or are preempted within a second. Two pods are real, and the rest are sockets."""

import asyncio
import json
import resource
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import psutil
from harness import Figure

from pilothouse.local.pods import LocalPod
from support.launchers import Recorder, run_script

PODS = 2000
CULPRIT = PODS - 10  # it reports almost last, when the first have long said goodbye


def measure() -> list[Figure]:
    resource.setrlimit(resource.RLIMIT_NOFILE, (2 * PODS, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    figures = []
    for event, code in (("failure", 42), ("preemption", 143)):
        storm = _Storm(event)
        with tempfile.TemporaryDirectory() as folder:
            script = (
                '((PILOTHOUSE_RESTART_ATTEMPT)) && exit; meet; ((JOB_COMPLETION_INDEX)) || echo "all up"; sleep 300'
            )
            run = run_script(script, Path(folder), watcher=storm)
        storm.thread.join()
        misled = storm.deaf + sum(each != code for each in run.exit_codes[:2])
        figures += [
            Figure(f"Pods of {PODS} that miss the cause of a {event}", misled, "pods", 0),
            Figure(f"Pod 0's CPU time in that {event}", storm.cpu_s, "s", 3, f"with {storm.threads} threads"),
        ]
    return figures


class _Storm(Recorder):
    def __init__(self, event: str) -> None:
        super().__init__()
        self.preempted = event == "preemption"
        self.deaf, self.threads, self.cpu_s = PODS, 0, 0.0

    def output(self, pod: LocalPod, lines: bytes) -> None:
        if b"all up" in lines:
            self.thread = threading.Thread(target=asyncio.run, args=(self._storm(pod),))
            self.thread.start()

    async def _storm(self, first: LocalPod) -> None:
        env, process = first.container.env, psutil.Process(first.process.pid)
        links = [await asyncio.open_connection("127.0.0.1", int(env["MASTER_PORT"]) + 1) for _ in range(2, PODS)]
        for index, (reader, writer) in enumerate(links, 2):
            writer.write(_line(index, token=env["PILOTHOUSE_JOB_UID"]))
            await reader.readline()
        self.threads, before = process.num_threads(), sum(process.cpu_times()[:2])
        heard = asyncio.gather(*(self._pod(index, *link) for index, link in enumerate(links, 2)))
        try:
            while True:
                self.cpu_s = sum(process.cpu_times()[:2]) - before
                await asyncio.sleep(0.02)
        except psutil.NoSuchProcess:
            self.deaf = (await heard).count(False)

    async def _pod(self, index: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> bool:
        await asyncio.sleep(index / PODS)
        if self.preempted:
            said = _line(index, type="stopping")
        else:
            cause, kind = ("gpu_out_of_memory", "fatal") if index == CULPRIT else ("nccl_error", "fault")
            failure = {"cause": cause, "kind": kind, "summary": "x" * 500, "at": time.time()}
            said = _line(index, type="failed", failure=failure, code=42 if index == CULPRIT else 1)
        writer.write(said)
        await asyncio.sleep(0.5)
        writer.write(_line(index, type="goodbye"))
        writer.write_eof()
        heard = await reader.read()
        writer.close()
        if self.preempted:
            return b"stopping" in heard or index == 2  # which was the first to say so
        return b"gpu_out_of_memory" in said + heard


def _line(index: int, **content: Any) -> bytes:
    return json.dumps({"pod": f"pod-{index}", "node": f"node-{index}", **content}).encode() + b"\n"
