"""The review, as a browser shows it. Screenshots are left in build/screenshots."""

import itertools
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from harness.project import COMMAND, Project, customers, truth, weak
from harness.servers import free_port, running
from promotion.rounds.machine import Machine
from tests.live import Live
from tests.rolling import Growing, flipped

pytestmark = pytest.mark.stack
SCREENSHOTS = Path(__file__).parents[2] / "build" / "screenshots"
HOSTILE = "<script>document.title='ran'</script>"
# The labels of a chart that overlap another.
OVERLAPPING = """() => [...document.querySelectorAll('svg')].flatMap(svg => {
    const boxes = [...svg.querySelectorAll('text')].map(t => [t, t.getBoundingClientRect()]);
    const meet = (a, b) => Math.min(a.right, b.right) - Math.max(a.left, b.left) > 1
        && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 2;
    return boxes.filter(([t, a]) => boxes.some(([u, b]) => t !== u && meet(a, b)))
        .map(([t]) => t.textContent);
})"""


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=[offline]
        )
        expect.set_options(timeout=60_000)
        yield browser.new_page(viewport={"width": 1500, "height": 1050})
        browser.close()


def seen(page, name, *texts, within=None):
    for text in texts:
        expect((within or page).get_by_text(text).first).to_be_visible()
    page.screenshot(path=SCREENSHOTS / f"{name}.png")


def follow(page, link):
    href = page.get_by_role("link", name=link).first.get_attribute("href")
    page.goto(page.url.partition("#")[0] + href)


def fits(page, name, html):
    """Light and dark, in a frame of 320 pixels and on a desktop."""
    page.set_content(html)
    for scheme, width in itertools.product(["light", "dark"], [320, 1100]):
        page.emulate_media(color_scheme=scheme)
        page.set_viewport_size({"width": width, "height": 800})
        page.screenshot(path=SCREENSHOTS / f"report-{name}-{scheme}-{width}.png", full_page=True)
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.evaluate(OVERLAPPING) == []


def test_a_reviewer_goes_from_the_model_to_the_report_and_approves_by_tag(project, page):
    """On a remote MLflow, whose files are in S3."""
    online = {"segments": ["city"], "stages": ["shadow", "canary"], "approval": True}
    project.configure(search={"trials": 30, "candidates": 20}, online=online, name="re viewed")
    for seed, name in enumerate(["history.csv", "recent.csv"]):
        project.write(name, customers(4000, seed).replace({"Oslo": HOSTILE}))
    project.register(weak)
    result, winner = project.promote(), project.state.latest.chosen
    model = f"{os.environ['MLFLOW_TRACKING_URI']}/#/models/re%20viewed"

    page.goto(model)
    seen(page, "model", "Version 1 is in production now", "Awaiting a reviewer", "staging-20")
    assert "<!--" not in page.inner_text("body")
    follow(page, f"Open version {winner}")
    seen(page, "version", result.reason, "is not an approval")
    follow(page, "the round")
    seen(page, "round", result.reason, f"Version {winner}: proven")
    follow(page, "Open the report")
    report = page.frame_locator("iframe")
    seen(page, "report", result.reason, "Advantage over time", HOSTILE, within=report)
    assert (report.locator("svg").count(), report.locator("script").count()) == (6, 0)

    page.goto(f"{model}/versions/{winner}")
    page.get_by_placeholder("Name").fill("reviewer")
    page.get_by_placeholder("Value").fill("ann")
    page.get_by_role("button", name="Add", exact=True).click()
    expect(page.get_by_role("cell", name="ann", exact=True)).to_be_visible()
    row = page.get_by_role("row").filter(has_text="pending")
    row.get_by_role("button").first.click()
    page.locator("input[value=pending]").fill(f"approved - {HOSTILE}")
    page.get_by_role("button", name="Save").click()
    expect(page.get_by_role("cell", name=f"approved - {HOSTILE}")).to_be_visible()
    assert project.promote().production == winner

    page.goto(model)
    page.reload()
    seen(page, "model-promoted", f"Version {winner} is in production", f"by ann: {HOSTILE}")
    follow(page, "Report")
    page.set_viewport_size({"width": 1024, "height": 800})
    seen(page, "report-1024", "Promoted.", within=report)
    verdict = report.locator(".verdict")
    assert verdict.bounding_box()["width"] <= 300
    assert verdict.locator("code").inner_text() == "promotion rollback"
    assert page.title() != "ran"
    fits(page, "promoted", project.report())


def test_rolling_rounds_show_in_the_ui_of_a_local_store(tmp_path, page):
    growing, port = Growing(project := Project(tmp_path)).start(), free_port()
    growing.promote()
    for change in None, flipped, None, None:
        (growing.add(change) if change else growing.add()).promote()
    refreshed = project.report()
    Machine(project.config).roll_back(by="bo", why="complaints from support")

    command = [COMMAND, "ui", "--config", project.path, "--port", str(port)]
    with running(command, f"http://127.0.0.1:{port}/health", stderr=subprocess.DEVNULL):
        for scheme, width in ("light", 1500), ("dark", 800):
            page.emulate_media(color_scheme=scheme)
            page.set_viewport_size({"width": width, "height": 1050})
            page.goto(f"http://127.0.0.1:{port}/#/models/churn")
            page.evaluate(
                f"localStorage['_mlflow_dark_mode_toggle_enabled'] = {width < 1000:d} > 0"
            )
            page.reload()
            seen(page, f"model-{scheme}", "by bo: complaints from support", "Refreshed.")
        follow(page, "Report")
        seen(page, "report-dark", "Rolled back.", within=page.frame_locator("iframe"))
    fits(page, "refreshed", refreshed)
    fits(page, "rolled-back", project.report())


def test_the_reports_of_a_kept_and_a_waiting_round_fit(tmp_path, page):
    (project := Project(tmp_path)).setup().register(truth)
    assert project.promote().outcome == "kept"
    fits(page, "kept", project.report())

    live = Live(project).start(online={"min_days": 7, "segments": ["city"]})
    for _ in range(3):
        live.send(300)
        assert live.look(after=86_400).outcome == "waiting"
    live.router.close()
    fits(page, "waiting", project.report())
