"""Pod 0's part in the probe: it waits for the others, and leads them through the rounds."""

import asyncio
import contextlib
import dataclasses
import json
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from pilothouse_pod.node import sockets
from pilothouse_pod.node.check import CheckContext
from pilothouse_pod.probe.agent import IMPORT_FACTOR, SLACK_S, join_timeout_s
from pilothouse_pod.probe.node_verdicts import FAIL, judge
from pilothouse_pod.probe.pairing import ROUNDS, Group, next_groups
from pilothouse_pod.records import jsonform
from pilothouse_pod.records.artifact_format import Failure
from pilothouse_pod.records.formatting import counted, duration
from pilothouse_pod.records.survey import BURN_IN, NETWORK, NODE, NVLINK, Node, Survey, Task, Trial, title_of
from pilothouse_pod.spec.engines import engine_of
from pilothouse_pod.spec.run import Run

_LOG_EVERY_S = 60


def tests_of(run: Run) -> tuple[str, ...]:
    wanted = {NODE: True, BURN_IN: run.probe.burn_in_s, NVLINK: run.platform.nodes_per_rack > 1, NETWORK: True}
    return tuple(test for test, on in wanted.items() if on)


def longest_s(run: Run) -> float:
    """How long the probe takes if every deadline is reached."""
    rounds = len(tests_of(run)) * ROUNDS * (2 * run.probe.timeout_s + 2 * SLACK_S)
    return IMPORT_FACTOR * run.probe.timeout_s + 2 * join_timeout_s(run) + rounds + run.probe.burn_in_s


@dataclass
class _Member:
    node: Node
    index: int
    host: str
    port: int
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter


class Leader:
    def __init__(self, attempt: CheckContext) -> None:
        self._pod, self._run, self._say = attempt.pod, attempt.pod.run, attempt.say
        self._members: dict[str, _Member] = {}
        self._trials: list[Trial] = []
        self._only_probes = engine_of(self._run).only_probes
        self._joining, self._last_joined_at = True, math.inf
        sockets.allow_many()
        address = attempt.env["MASTER_ADDR"] if self._run.embedded else ""
        self._server = sockets.listen(address, int(attempt.env["MASTER_PORT"]))

    def lead(self, conclude: Callable[[Survey], Failure | None]) -> Failure | None:
        return asyncio.run(self._lead(conclude))

    async def _lead(self, conclude: Callable[[Survey], Failure | None]) -> Failure | None:
        failure = None
        server = await asyncio.start_server(self._greet, sock=self._server, backlog=4096)
        try:
            with contextlib.closing(server):  # torchrun needs the port next
                await self._wait_for_all()
            self._joining = False
            await self._run_tests()
            failure = conclude(self._survey())
        finally:
            # Every pod gets the failure, so that none starts training. But in a run that only probes, a pod that
            # failed would make JobSet end pod 0 before it has published the results.
            shared = dataclasses.asdict(failure) if failure and not self._only_probes else None
            last = sockets.line({"failure": shared})
            await asyncio.gather(*(self._dismiss(member, last) for member in self._members.values()))
        return failure

    async def _run_tests(self) -> None:
        for test in tests_of(self._run):
            rounds = 0
            while groups := next_groups(self._survey(), test, rounds):
                rounds += 1
                await self._round(test, rounds, groups)
            judgement = judge(self._survey())
            # Before training, every further test would only delay the restart, or the warning.
            if not self._only_probes and (judgement.problems or any(not node.slow for node in judgement.of(FAIL))):
                return

    def _survey(self) -> Survey:
        members = sorted(self._members.values(), key=lambda member: member.index)
        return Survey(
            tests=tests_of(self._run),
            expected=self._pod.stage.nodes,
            pass_mark=self._run.probe.pass_mark,
            nodes=tuple(member.node for member in members),
            trials=tuple(self._trials),
        )

    async def _greet(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError, RecursionError, asyncio.TimeoutError):
            hello = json.loads(await asyncio.wait_for(reader.readline(), SLACK_S))
            node, index = jsonform.load(Node, hello["node"]), int(hello["index"])
            if hello["token"] == self._pod.job_uid and self._joining:
                if node.name in self._members:  # pods that take no GPU may share a node
                    node = replace(node, name=f"{node.name}/{index}")
                self._members[node.name] = _Member(node, index, str(hello["host"]), int(hello["port"]), reader, writer)
                self._last_joined_at = time.monotonic()
                return
        writer.close()

    async def _wait_for_all(self) -> None:
        wanted, began = self._pod.stage.nodes, time.monotonic()
        logged_at, late_after_s = began, IMPORT_FACTOR * self._run.probe.timeout_s
        while len(self._members) < wanted:
            now = time.monotonic()
            if now >= began + join_timeout_s(self._run):
                return
            # A run that only probes goes ahead once most pods have joined. Training needs them all anyway.
            if self._only_probes and 2 * len(self._members) > wanted and now > self._last_joined_at + late_after_s:
                return
            if now > logged_at + _LOG_EVERY_S:
                logged_at = now
                self._say(f"probe: {len(self._members)} of {counted(wanted, 'pod')} have joined")
            await asyncio.sleep(0.05)

    async def _round(self, test: str, number: int, groups: list[Group]) -> None:
        seconds = self._run.probe.burn_in_s if test == BURN_IN else 0
        allowed_s = seconds + self._run.probe.timeout_s * min(number, 2)  # a retry gets twice as long
        task = Task(test=test, label=f"{test}-{number}", seconds=seconds, allowed_s=allowed_s)
        size = counted(len(groups), "pair" if len(groups[0]) > 1 else "node")
        self._say(f"probe: the {title_of(test)} test, round {number}, on {size}")
        busy = {name for group in groups for name in group}
        for name, member in self._members.items():
            if name not in busy:
                member.writer.write(sockets.line(dataclasses.asdict(task)))
        work, began = asyncio.gather(*(self._run_trial(task, group) for group in groups)), time.monotonic()
        while not work.done():
            await asyncio.wait([work], timeout=_LOG_EVERY_S)
            if not work.done():
                self._say(f"probe: {duration(time.monotonic() - began)} of at most {duration(allowed_s)}")
        self._trials += work.result()

    async def _run_trial(self, task: Task, group: Group) -> Trial:
        first = self._members[group[0]]
        task = replace(task, nodes=group, host=first.host, port=first.port)
        parts = await asyncio.gather(*(self._ask(name, replace(task, place=n)) for n, name in enumerate(group)))
        errors = [(part.error, name) for name, part in zip(group, parts, strict=True) if part.error]
        if not errors:
            return parts[0]
        error, name = max(errors, key=lambda each: each[0].startswith("rank"))  # a rank's error beats a timeout
        return Trial(test=task.test, nodes=group, error=f"on {name}, {error}" if len(group) > 1 else error)

    async def _ask(self, name: str, task: Task) -> Trial:
        member, allowed_s = self._members[name], task.allowed_s + 2 * SLACK_S
        try:
            member.writer.write(sockets.line(dataclasses.asdict(task)))
            answer = json.loads(await asyncio.wait_for(member.reader.readline(), allowed_s))
            fault = answer.get("fault")
            if not fault:
                return jsonform.load(Trial, answer)
        except asyncio.TimeoutError:
            fault = f"Its pod did not answer in {allowed_s:g} s"
        except (OSError, ValueError):
            fault = "Its pod vanished"
        member.node = replace(member.node, fault=f"{fault}, in the {title_of(task.test)} test")
        return Trial(test=task.test, nodes=task.nodes, error=member.node.fault)

    async def _dismiss(self, member: _Member, last: bytes) -> None:
        """The agent closes first. Otherwise the port would be in TIME_WAIT, and a launcher might fail to bind it."""
        with contextlib.suppress(OSError, asyncio.TimeoutError):
            member.writer.write(last)
            await asyncio.wait_for(member.reader.read(), 1 if member.node.fault else SLACK_S)
        member.writer.close()
