"""The pages' charts, under a real mouse."""

import dataclasses
import math

import pytest

from pilothouse.report.build import report_for, summarise
from pilothouse.report.page import report_page
from pilothouse.report.trace import Steps
from support import browser
from support.commands import cli
from support.made_month import BEHIND, SOURCES, TASKS, write_month
from support.made_programmes import STEP_TOKENS, write_whole
from support.made_runs import CRASH, T0, bridge_line, loss_at, run_of, two_pods, write_attempt

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not browser.CHROMIUM, reason="needs Chromium on the PATH")]
MARKUP = "<img src=x onerror=alert(1)><b>@x $x"


@pytest.fixture(scope="module")
def chromium():
    with browser.chromium() as started:
        yield started


class Chart:
    def __init__(self, page, title="Loss"):
        self.page, self.figure = page, page.locator(f"figure:has(.chart[aria-label='{title}'])")

    def ask(self, expression):
        return self.figure.locator(".chart").evaluate(f"({{figure}}) => {expression}")

    def curves(self):
        lines = "figure.renderers.filter(r => r.name == 'curve' && r.visible)"
        return [
            dict(pairs)
            for pairs in self.ask(f"{lines}.map(({{data_source: {{data}}}}) => data.x.map((x, i) => [x, data.y[i]]))")
        ]

    def point_at(self, x, share=0.5):
        """`share` is of the height, from the top."""
        frame = self.ask(
            f"(f => [f.x_scale.compute({x}), f.bbox.top, f.bbox.height])(Bokeh.index.find_one(figure).frame)"
        )
        self.figure.scroll_into_view_if_needed()
        box = self.figure.locator(".chart").bounding_box()
        self.page.mouse.move(box["x"] + frame[0], box["y"] + frame[1] + share * frame[2], steps=3)

    def zoom(self, start, end):
        before = self.ask("figure.x_range.start")
        self.point_at(start)
        self.page.mouse.down()
        self.page.wait_for_timeout(350)  # as a hand may rest before it drags
        self.point_at(end)
        self.page.mouse.up()
        # A function, as Playwright would eval an expression again at each poll, which the page's policy forbids.
        self.page.wait_for_function(f"() => document.querySelector('.chart').figure.x_range.start != {before}")
        self.page.evaluate("async () => { for (const _ of Array(3)) await new Promise(requestAnimationFrame) }")


def test_a_long_runs_spike_is_drawn_and_zooming_reaches_the_steps_around_it(chromium, tmp_path):
    (tmp_path / "log").write_text(bridge_line(1))
    history, steps = report_for(str(tmp_path / "log")).history, Steps()
    for step in range(1, 200_001):
        steps.append(step, 60, {123_457: 9.5, 50_000: math.nan}.get(step, 2 + step % 7 / 100), 0)
    history = dataclasses.replace(history, attempts=(dataclasses.replace(history.attempts[0], steps=steps),))
    (tmp_path / "page.html").write_text(report_page(summarise(history, run_of())))
    with browser.opened(chromium, tmp_path / "page.html") as page:
        loss = Chart(page)
        (drawn,) = loss.curves()
        assert (drawn[123_457], math.isnan(drawn[50_000]), len(drawn) < 1000) == (9.5, True, True)
        for reach in (12_000, 1500, 150, 15):
            loss.zoom(123_457 - reach, 123_457 + reach)
        assert set(range(123_450, 123_465)) <= set(loss.curves()[0]) < set(range(123_400, 123_500))
        assert set(Chart(page, "Step time (s)").curves()[0]) == set(loss.curves()[0])
        loss.point_at(123_457)
        page.get_by_text("9.5 at step 123457").first.wait_for()
        page.get_by_role("button", name="Show all").click()
        assert max(loss.curves()[0]) == 200_000


def test_the_axes_and_the_scale_switch_and_an_event_is_told_as_text(chromium, tmp_path):
    write_attempt(tmp_path, two_pods(), range(1, 21), "failed", failure=CRASH, saves=[20])
    changed = dataclasses.replace(two_pods(), image=MARKUP)
    write_attempt(tmp_path, changed, range(21, 51), at=T0 + 1000)
    assert cli("report", tmp_path, "--html", tmp_path / "page.html").code == 0
    with browser.opened(chromium, tmp_path / "page.html") as page:
        loss = Chart(page)
        assert {"Gradient norm", "Learning rate"} < set(page.locator("figcaption > span").all_inner_texts())
        loss.point_at(20, 0.98)
        page.get_by_text(f"to {MARKUP}.").and_(page.locator(":not(td)")).first.wait_for()
        assert page.locator("img").count() == 0
        page.select_option("#across", "tokens")
        assert max(loss.curves()[0]) == 50 * changed.global_batch_size * changed.sequence_length
        page.select_option("#across", label="time")
        assert (max(loss.curves()[0]), loss.ask("figure.below[0].axis_label")) == (pytest.approx(1400 / 60), "minutes")
        loss.figure.get_by_label("log", exact=True).check()
        assert loss.ask("figure.y_scale.type") == "LogScale"
        page.wait_for_function(
            "figure => figure.querySelectorAll('.bk-Figure').length == 1", arg=loss.figure.element_handle()
        )


def test_compare_lays_the_runs_of_a_sweep_over_each_other(chromium, tmp_path):
    write_attempt(tmp_path / "sweep/a", two_pods(), range(1, 51))
    write_attempt(tmp_path / "sweep" / f"b{MARKUP}", two_pods(), range(1, 31), seconds=5)
    assert cli("compare", tmp_path / "sweep", "--html", tmp_path / "page.html").code == 0
    with browser.opened(chromium, tmp_path / "page.html", color_scheme="dark") as page:
        loss = Chart(page)
        assert [max(curve) / two_pods().step_tokens for curve in loss.curves()] == [50, 30]
        page.select_option("#across", "steps")
        assert [(max(curve), curve[10]) for curve in loss.curves()] == [(50, loss_at(10)), (30, loss_at(10))]
        loss.point_at(10)
        page.locator(".bk-tooltip-row-label", has_text=MARKUP).first.wait_for()
        assert page.locator("img").count() == 0
        page.get_by_label("a", exact=True).uncheck()
        assert [max(curve) for curve in loss.curves()] == [30]


def test_a_programme_is_one_curve_with_its_phases_named_and_its_side_branch_apart(chromium, tmp_path):
    assert cli("report", write_whole(tmp_path / "x"), "--html", tmp_path / "page.html").code == 0
    with browser.opened(chromium, tmp_path / "page.html") as page:
        page.select_option("#across", "steps")
        for title in ("Loss", "Learning rate"):
            curve, branch = Chart(page, title).curves()
            assert (list(curve), list(branch)) == (list(range(1, 43)), list(range(21, 29)))
        data = "figure.renderers.find(r => r.name == 'phases').data_source.data"
        names = f"{data}.text.map((text, i) => [text.trim(), {data}.x[i]])"
        assert dict(Chart(page).ask(names)) == {"main": 0, "anneal": 20, "trial": 20, "long": 30}
        page.select_option("#across", "tokens")
        curve, branch = Chart(page).curves()
        assert (max(curve), max(branch)) == ((20 + 2 * 10 + 4 * 12) * STEP_TOKENS, (20 + 8) * STEP_TOKENS)


def test_a_months_page_fits_a_phone_and_its_menus_and_scores_show_the_reports_figures(chromium, tmp_path):
    write_month(tmp_path / "x", log_every=10)
    report = report_for(str(tmp_path / "x"))
    (tmp_path / "page.html").write_text(report_page(report))
    with browser.opened(chromium, tmp_path / "page.html", width=375, is_mobile=True, has_touch=True) as page:
        assert page.evaluate("document.documentElement.scrollWidth") == 375
        assert not Chart(page).ask("figure.toolbar.tools.some(tool => tool.type == 'BoxZoomTool')")  # a drag scrolls
        last_set = page.get_by_role("cell", name=SOURCES[-1])
        assert last_set.count() == 0
        page.locator("details.rest summary").first.click()
        assert last_set.count() == 1
        assert page.input_value("#across") == "tokens" and page.locator("progress").count() == 2
        page.select_option("#across", "steps")
        for title, name, expected in (
            ("Validation loss", SOURCES[3], report.validation_sets[SOURCES[3]]),
            ("Bits per byte", SOURCES[-1], report.bits_per_byte[SOURCES[-1]]),
            ("Logged", "z_loss", report.metrics["z_loss"]),
        ):
            page.get_by_label(f"{title} to show").select_option(name)
            drawn = Chart(page, title).curves()[0]
            assert len(drawn) > 90 and drawn == pytest.approx({step: expected[step] for step in drawn}, rel=1e-6)
        reference, own, _ = Chart(page, BEHIND).curves()
        assert own == pytest.approx(report.scores[BEHIND])
        assert reference == pytest.approx(
            {step: each["value"] for step, each in report.reference_scores[BEHIND].items()}
        )
        bars = Chart(page, BEHIND).ask("figure.renderers.filter(r => r.name == 'errors')[1].data_source.data")
        assert bars["high"][-1] - bars["low"][-1] == pytest.approx(2 * TASKS[BEHIND][2], rel=1e-3)
