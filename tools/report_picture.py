"""Draws docs/images/report.png: the top of the page for the made-up month of tests/support/made_month.py.

    .venv/bin/python tools/report_picture.py [PAGE.html]

It needs Chromium on the PATH. With a file name, it also keeps the whole page there.
"""

import dataclasses
import io
import sys
import tempfile
from pathlib import Path
from unittest import mock

from PIL import Image

from pilothouse.report.build import report_for
from pilothouse.report.page import report_page

ROOT = Path(__file__).resolve().parents[1]
PRICE = 10.0  # as made-up as the rest
WIDTH, COLOURS = 1200, 64


def main() -> None:
    sys.path.insert(0, str(ROOT / "tests"))
    from support import browser
    from support.made_month import write_month

    with tempfile.TemporaryDirectory() as folder, browser.chromium() as chromium:
        with mock.patch("time.time", return_value=write_month(Path(folder, "atlas"))):
            report = dataclasses.replace(report_for(f"{folder}/atlas", with_pods=True), price=PRICE)
        file = Path(sys.argv[1] if sys.argv[1:] else f"{folder}/page.html").resolve()
        file.write_text(report_page(report), encoding="utf-8")
        with browser.opened(chromium, file) as page:
            page.locator("h1 + p").evaluate("subject => subject.append('. All of this data is made up.')")
            last = page.locator(".remark").bounding_box()  # below the table of scores
            clip = {"x": 0, "y": 0, "width": WIDTH, "height": last["y"] + last["height"] + 4}
            picture = Image.open(io.BytesIO(page.screenshot(clip=clip, full_page=True)))
    picture.convert("RGB").quantize(COLOURS, Image.Quantize.FASTOCTREE).save(
        ROOT / "docs/images/report.png", optimize=True
    )


if __name__ == "__main__":
    main()
