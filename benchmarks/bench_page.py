"""How soon Chromium has drawn a report's page, for a long run beside a short one, and for a programme's month."""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from bench_report import report_argv, step_bytes, write_log
from harness import Figure

from support import browser
from support.made_month import write_month

STEPS, FEW = 200_000, 50


def measure() -> list[Figure]:
    if not browser.CHROMIUM:
        print("page: skipped, as there is no Chromium on the PATH")
        return []
    with tempfile.TemporaryDirectory() as folder, browser.chromium() as chromium:
        pages = [Path(folder, f"{steps}.html") for steps in (STEPS, FEW)]
        for steps, page in zip((STEPS, FEW), pages, strict=True):
            log = Path(folder, "run.log")
            write_log(log, steps * step_bytes(), 0)
            subprocess.run([*report_argv(log), "--html", str(page)], check=True, capture_output=True)
        times = [_drawn_s(chromium, page) for page in pages * 5]
        long, short = statistics.median(times[::2]), statistics.median(times[1::2])
        detail = f"{long:.2f} s against {short:.2f} s; {pages[0].stat().st_size / 1e6:.0f} MB"
        write_month(Path(folder, "month"))
        month = Path(folder, "month.html")
        argv = [sys.executable, "-m", "pilothouse", "report", f"{folder}/month", "--html", str(month)]
        subprocess.run(argv, check=True, capture_output=True)
        month_s = statistics.median(_drawn_s(chromium, month) for _ in range(5))
        month_size = f"{month.stat().st_size / 1e6:.1f} MB"
    return [
        Figure(f"a page of {STEPS:,} steps, against {FEW}", long / short, "x", 2, detail),
        Figure("opening that page", long, "s", 2),
        Figure("opening a month with 20 sources and 10 tasks", month_s, "s", 2, month_size),
    ]


def _drawn_s(chromium: object, page: Path) -> float:
    with browser.opened(chromium, page) as drawn:
        return int(drawn.get_attribute("body", "data-drawn-ms")) / 1000
