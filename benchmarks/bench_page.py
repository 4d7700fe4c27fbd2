"""How soon Chromium has drawn a report's page, for a long run beside a short one."""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from bench_report import write_log
from harness import Figure

from support import browser

STEPS, FEW = 200_000, 50
_STEP_BYTES = 375


def measure() -> list[Figure]:
    if not browser.CHROMIUM:
        print("page: skipped, as there is no Chromium on the PATH")
        return []
    with tempfile.TemporaryDirectory() as folder, browser.chromium() as chromium:
        pages, times = [Path(folder, f"{steps}.html") for steps in (STEPS, FEW)], list[float]()
        for steps, page in zip((STEPS, FEW), pages, strict=True):
            assert write_log(log := Path(folder, "run.log"), steps * _STEP_BYTES, 0) == steps
            argv = [sys.executable, "-m", "pilothouse", "report", log, "--recipe", "llama31-405b-fp8mx", "--html", page]
            subprocess.run(argv, check=True, capture_output=True)
        for page in pages * 5:
            with browser.opened(chromium, page) as drawn:
                times.append(int(drawn.get_attribute("body", "data-drawn-ms")) / 1000)
        long, short = statistics.median(times[::2]), statistics.median(times[1::2])
        detail = f"{long:.2f} s against {short:.2f} s; {pages[0].stat().st_size / 1e6:.0f} MB"
    return [
        Figure(f"a page of {STEPS:,} steps, against {FEW}", long / short, "x", 2, detail),
        Figure("opening that page", long, "s", 2),
    ]
