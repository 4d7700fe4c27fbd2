"""How soon Chromium has drawn a report's page, for a long run beside a short one."""

import statistics
import subprocess
import tempfile
from pathlib import Path

from bench_report import report_argv, step_bytes, write_log
from harness import Figure

from support import browser

STEPS, FEW = 200_000, 50


def measure() -> list[Figure]:
    if not browser.CHROMIUM:
        print("page: skipped, as there is no Chromium on the PATH")
        return []
    with tempfile.TemporaryDirectory() as folder, browser.chromium() as chromium:
        pages, times = [Path(folder, f"{steps}.html") for steps in (STEPS, FEW)], list[float]()
        for steps, page in zip((STEPS, FEW), pages, strict=True):
            log = Path(folder, "run.log")
            write_log(log, steps * step_bytes(), 0)
            subprocess.run([*report_argv(log), "--html", str(page)], check=True, capture_output=True)
        for page in pages * 5:
            with browser.opened(chromium, page) as drawn:
                times.append(int(drawn.get_attribute("body", "data-drawn-ms")) / 1000)
        long, short = statistics.median(times[::2]), statistics.median(times[1::2])
        detail = f"{long:.2f} s against {short:.2f} s; {pages[0].stat().st_size / 1e6:.0f} MB"
    return [
        Figure(f"a page of {STEPS:,} steps, against {FEW}", long / short, "x", 2, detail),
        Figure("opening that page", long, "s", 2),
    ]
