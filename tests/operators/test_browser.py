"""The pages in headless Chromium. With SCREENSHOTS=FOLDER, it keeps a picture of each."""

import os
import sys
from pathlib import Path

import pytest

from operators.tools import program
from rankwatch.cli.commands import demo_job
from support.ranks import QUIET_TORCH
from support.sidecar import rankwatch
from support.waiting import until

pytestmark = pytest.mark.slow

FLAGS = (
    "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
)


@pytest.fixture(scope="module")
def browser():
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = program("chromium")
    for flag in [
        *FLAGS.split(),
        "disable-sync",
        "window-size=1280,1080",
        *["no-sandbox"] * (os.geteuid() == 0),
    ]:
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(program("chromedriver"))) as driver:
        yield driver


def texts(browser, selector):
    return [element.text for element in browser.find_elements("css selector", selector)]


def look(browser, name):
    """It fits the window, loaded nothing and broke no rule of its own policy."""
    overflows = "e => e.scrollWidth > e.clientWidth"
    assert not browser.execute_script(
        f"return [...document.querySelectorAll('html, .scroll')].some({overflows})"
    )
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert browser.get_log("browser") == []
    if folder := os.environ.get("SCREENSHOTS"):
        browser.save_screenshot(Path(folder) / f"{name}.png")


def test_one_click_leads_from_the_overview_to_the_line(browser, sidecar, start):
    name = "<img src=x onerror=alert(1)>"
    start("faults.spreads", size=4, RANKWATCH_JOB=name)
    incident = sidecar.incident(lambda found: len(found["waiting"]) == 3)
    browser.get(f"http://{sidecar.http}/")
    assert name in texts(browser, "h3")[0] and not texts(browser, "img")
    look(browser, "overview")
    browser.find_element("partial link text", incident["summary"][:20]).click()
    until(lambda: texts(browser, "#graph"), "the incident's page")
    assert texts(browser, "#graph .named text") == ["rank 1", "has not arrived"]
    assert set(texts(browser, "#grid .odd")) == {"≠ not reached"}
    assert "in spreads" in texts(browser, ".stack")[0] and not texts(browser, "img")
    look(browser, "chain")


@pytest.mark.parametrize(
    ("case", "odd", "line"),
    [("mismatch", "≠ broadcast", "in save_best"), ("deadlock", "≠ not reached", "in average")],
)
def test_the_file_for_a_ticket_works_without_the_sidecar(browser, sidecar, folder, case, odd, line):
    job = (
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--nproc-per-node=4",
        demo_job.__file__,
    )
    flags = "--job=demo", "--abort-on=any", "--abort-after=2s"
    assert rankwatch("run", *flags, "--", *job, case, folder, env=QUIET_TORCH).returncode == 86
    sidecar.stop()
    assert rankwatch("explain", "--html", folder / "ticket.html").returncode == 0
    browser.get((folder / "ticket.html").as_uri())
    (marked,) = browser.find_elements("css selector", "#grid .odd")
    plain = browser.find_element("css selector", "#grid td:not(.odd)")
    assert marked.text.startswith(odd) and texts(browser, "#grid .named")[0].startswith("rank 2")
    assert marked.value_of_css_property("color") != plain.value_of_css_property("color")
    assert line in texts(browser, "#grid")[0]
    look(browser, case)
