"""What watches an attempt. To add a monitor, write its class and list it in `MONITORS`."""

from collections.abc import Callable

from pilothouse_pod.monitors.monitor import Monitor
from pilothouse_pod.monitors.saves import SaveMonitor
from pilothouse_pod.monitors.slowness import PaceMonitor
from pilothouse_pod.monitors.spikes import SpikeMonitor
from pilothouse_pod.monitors.watchdog import HangMonitor
from pilothouse_pod.node.pod import Pod

MONITORS: tuple[Callable[[Pod, float], Monitor], ...] = (HangMonitor, SaveMonitor, SpikeMonitor, PaceMonitor)
