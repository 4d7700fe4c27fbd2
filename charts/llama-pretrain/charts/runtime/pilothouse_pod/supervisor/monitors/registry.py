"""What watches an attempt. To add a monitor, write its class and list it in `MONITORS`."""

from collections.abc import Callable

from pilothouse_pod.node.pod import Pod
from pilothouse_pod.supervisor.monitors.monitor import Monitor
from pilothouse_pod.supervisor.monitors.saves import SaveMonitor
from pilothouse_pod.supervisor.monitors.slowness import PaceMonitor
from pilothouse_pod.supervisor.monitors.spikes import SpikeMonitor
from pilothouse_pod.supervisor.monitors.watchdog import HangMonitor

MONITORS: tuple[Callable[[Pod, float], Monitor], ...] = (HangMonitor, SaveMonitor, SpikeMonitor, PaceMonitor)
