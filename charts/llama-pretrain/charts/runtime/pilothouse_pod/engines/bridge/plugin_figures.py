"""The figures that a plugin logs: their means go on the step's line, and to TensorBoard and W&B."""

import re
from typing import Any

from pilothouse_pod.engines.bridge.rank_zero import warn
from pilothouse_pod.records.log_lines import PLUGIN_FIGURES

MAX_FIGURES = 40  # which with the longest names still fit in what is read of a step's line


class Figures:
    def __init__(self) -> None:
        self._sums: dict[str, tuple[Any, int]] = {}  # each with its count
        self._names: list[str] = []  # the same on every rank
        self._line = ""

    def log(self, name: str, value: Any) -> None:
        """From any rank, at any time. A tensor counts as its mean, and stays on its GPU until the step has ended."""
        value = value.detach().float().mean() if hasattr(value, "detach") else float(value)
        name = re.sub(r"^\W|[^\w ./()%+-]", "_", str(name).strip(), flags=re.ASCII)[:60] or "_"
        total, count = self._sums.get(name, (0.0, 0))
        self._sums[name] = total + value, count + 1

    def join(self, callbacks: Any) -> None:
        """Call it after the plugin's own callbacks have been added."""
        from megatron.bridge.training.utils import train_utils

        show = train_utils.print_rank_last

        def show_with_figures(line: str) -> None:
            show(line + self._line if " iteration " in line else line)

        # Not through Bridge's own figures, of which it prints only those above 0.
        train_utils.print_rank_last = show_with_figures
        callbacks.register("on_train_step_end", self._end_step)

    def _end_step(self, context: Any) -> None:
        state = context.state
        step = state.train_state.step + 1
        if step % state.cfg.logger.log_interval:
            return
        means = self._means()
        self._line = "".join(f" {name}: {mean: .6E} |" for name, mean in means.items())
        if means:
            self._line = PLUGIN_FIGURES + self._line
            for name, mean in means.items() if state.tensorboard_logger else ():
                state.tensorboard_logger.add_scalar(name, mean, step)
            if state.wandb_logger:
                state.wandb_logger.log(means, step)

    def _means(self) -> dict[str, float]:
        """Over all ranks' calls since the last line. It takes one small collective, unless a name is new."""
        import torch

        rows = self._added_up()
        if rows[-1][0]:
            lists: list[Any] = [None] * torch.distributed.get_world_size()
            torch.distributed.all_gather_object(lists, list(self._sums)[: 2 * MAX_FIGURES])
            names = list(dict.fromkeys([*self._names, *(name for each in lists for name in each)]))
            if len(names) >= MAX_FIGURES:
                warn(f"training.plugin has logged {MAX_FIGURES} names, which is the limit; any others are left out")
            self._names = names[:MAX_FIGURES]
            rows = self._added_up()
        self._sums = {}
        return {name: total / count for name, (total, count) in zip(self._names, rows, strict=False) if count}

    def _added_up(self) -> list[list[float]]:
        """A sum and a count for each name, and then the number of names that are new."""
        import torch

        new = len(self._sums.keys() - self._names) if len(self._names) < MAX_FIGURES else 0
        rows = [(float(total), count) for total, count in (self._sums.get(name, (0, 0)) for name in self._names)]
        table = torch.tensor([*rows, (new, 0)], dtype=torch.float64, device=torch.cuda.current_device())
        torch.distributed.all_reduce(table)
        return list(table.tolist())
