"""PyTorch's profiler in a rank, for training.profile.pytorch and for `pilothouse profile`.

Bridge 0.5.1 counts that profiler's steps from the attempt's start, and begins a step sooner than with nsys.
"""

import contextlib
import functools
import gzip
import importlib
import os
import shutil
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from pilothouse_pod.engines.bridge.rank_zero import warn
from pilothouse_pod.records import profile_requests as requests
from pilothouse_pod.records.log_lines import profiling_line, say_in_rank
from pilothouse_pod.records.profile_requests import BUSY, FAILED, TRACING, WRITTEN, Trace
from pilothouse_pod.records.whole_file import replacing
from pilothouse_pod.spec.run import Run

LAST_WRITE_S, STOP_S = 600, 5  # for a trace to be written after the last step, and before a restart


@contextlib.contextmanager
def tracing(run: Run, state: Any, output: str) -> Iterator[None]:
    """Around Bridge's `train`."""
    tracer = _Tracer(run, state, Path(output))
    training: Any = importlib.import_module("megatron.bridge.training.train")
    training.train_step = tracer.around(training.train_step)
    try:
        yield
    except SystemExit:  # after any other error, the profiler might wait for ever for the GPU
        tracer.close(STOP_S)
        raise
    tracer.close(LAST_WRITE_S)


class _Tracer:
    def __init__(self, run: Run, state: Any, output: Path) -> None:
        self._run, self._state, self._output = run, state, output
        self._rank = int(os.environ["RANK"])
        self._folder = requests.folder_for(output.parent, self._rank)
        self._request = str(self._folder / requests.REQUEST)
        self._profiler: Any = None
        self._trace, self._file = Trace(), output
        self._writer = threading.Thread()
        with contextlib.suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)

        step, model = state.train_state.step, state.cfg.model
        uses_graphs = getattr(model, "cuda_graph_impl", "none") != "none"
        self._captured_at = step + 1 + model.cuda_graph_warmup_steps if uses_graphs else 0
        self._window, self._is_ours = range(0), False  # of training.profile
        config = state.cfg.profiling
        if config and (config.use_pytorch_profiler or config.use_nsys_profiler):
            if step >= config.profile_step_end:
                warn(f"the profile's steps have passed, as the run goes on after step {step}")
            else:  # a restart within the window leaves its rest
                config.profile_step_start = max(config.profile_step_start, step)
            if self._rank in (config.profile_ranks or [self._rank]):
                self._window = range(config.profile_step_start + 1, config.profile_step_end + 1)
            if config.use_pytorch_profiler and not config.pytorch_profiler_collect_chakra:
                self._is_ours, config.use_pytorch_profiler = True, False

    def around(self, train_step: Callable[..., Any]) -> Callable[..., Any]:
        import torch

        @functools.wraps(train_step)
        def traced(*arguments: Any, **keywords: Any) -> Any:
            step = self._state.train_state.step + 1
            if self._profiler and step > (self._trace.last_step or 0):  # its last step was skipped
                self._stop()
            if not self._profiler:
                self._start_if_due(step)
            if not self._profiler:
                return train_step(*arguments, **keywords)
            with torch.profiler.record_function(f"step {step}"):
                result = train_step(*arguments, **keywords)
            if step == self._trace.last_step:
                self._stop()
            return result

        return traced

    def close(self, within_s: float) -> None:
        if self._profiler:
            self._trace = replace(self._trace, last_step=self._state.train_state.step)
            self._stop()
        if self._writer.is_alive():
            self._writer.join(within_s)

    def _start_if_due(self, step: int) -> None:
        if self._is_ours and step in self._window:
            self._is_ours = False
            file = self._output / "torch_profile" / f"rank-{self._rank}.json.gz"
            with self._failing_softly(Trace()):
                location = f"files/torch_profile/{file.name} among this pod's artifacts"
                self._start(Trace(first_step=step, last_step=self._window[-1], location=location), file)
        elif os.path.exists(self._request) and step > self._captured_at and not self._writer.is_alive():
            with contextlib.suppress(OSError, ValueError):
                self._answer(requests.read(Path(self._request)), step)

    def _answer(self, asked: Trace, step: int) -> None:
        run, last = self._run, min(step + asked.steps - 1, self._state.cfg.train.train_iters)
        if run.resilience.straggler_report_s or (run.profile.nsys and self._window):
            reason = "resilience.stragglerReport or training.profile.nsys has CUPTI, which serves one at a time"
            requests.end(self._folder, replace(asked, state=FAILED, reason=reason))
        elif step < self._window.stop and last >= self._window.start:
            reason = f"training.profile takes steps {self._window[0]} to {self._window[-1]}; ask again after those"
            requests.end(self._folder, replace(asked, state=BUSY, reason=reason))
        else:
            name = Path(requests.PROFILES, f"steps-{step}-{last}", f"rank-{self._rank}.json.gz")
            file = (run.artifacts.folder or self._output) / name
            location = run.artifacts.locate(str(file))
            trace = replace(asked, state=TRACING, first_step=step, last_step=last, location=location)
            with self._failing_softly(trace):
                requests.store(self._folder, trace)
                self._start(trace, file)

    def _start(self, trace: Trace, file: Path) -> None:
        import torch

        say_in_rank(profiling_line(trace.first_step or 0, trace.last_step or 0))
        config = self._state.cfg.profiling
        profiler = torch.profiler.profile(
            record_shapes=getattr(config, "pytorch_profiler_collect_shapes", False),
            with_stack=getattr(config, "pytorch_profiler_collect_callstack", False),
        )
        profiler.start()
        self._profiler, self._trace, self._file = profiler, trace, file

    def _stop(self) -> None:
        profiler, self._profiler = self._profiler, None
        plain = self._folder / f"{self._trace.first_step}.trace"
        with self._failing_softly(self._trace):
            profiler.stop()
            profiler.export_chrome_trace(str(plain))
            self._writer = threading.Thread(target=self._write, args=(self._trace, plain, self._file), daemon=True)
            self._writer.start()

    def _write(self, trace: Trace, plain: Path, file: Path) -> None:
        with self._failing_softly(trace), plain.open("rb") as source:
            plain.unlink()
            file.parent.mkdir(parents=True, exist_ok=True)
            with replacing(file) as temporary, gzip.open(temporary, "wb", compresslevel=3) as packed:
                shutil.copyfileobj(source, packed, 2**24)
            say_in_rank(f"the trace of steps {trace.first_step} to {trace.last_step} is {trace.location}")
            if trace.id:
                requests.end(self._folder, replace(trace, state=WRITTEN))

    @contextlib.contextmanager
    def _failing_softly(self, trace: Trace) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            reason = f"the profiler failed with {error!r:.300}"
            say_in_rank(f"warning: {reason}")
            if trace.id:
                with contextlib.suppress(OSError):
                    requests.end(self._folder, replace(trace, state=FAILED, location="", reason=reason))
