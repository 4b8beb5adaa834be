"""The grading page in Chromium."""
# ruff: noqa: F811

from collections import Counter
from pathlib import Path

import pandas as pd
import pytest
from service import AUTOREL, started
from serving import serve  # noqa: F401
from test_grading import new_rows, stored

import autorel
from autorel.data.demo import GRADES

PHONE = {"viewport": {"width": 360, "height": 640}, "has_touch": True, "is_mobile": True}
IDLE = "main[aria-busy=false]"


@pytest.fixture
def visit(browser):
    """Open a server's page in a browser of its own. No page may fail, or load from anywhere else."""
    faults = []

    def opened(url, rater=None, **device):
        page, url = browser.new_context(**device).new_page(), str(url)
        page.set_default_timeout(120_000)
        page.on("request", lambda request: "://127.0.0.1:" in request.url or faults.append(request.url))
        page.on("pageerror", faults.append)
        page.goto(url)
        if rater:
            page.get_by_label("Your name").fill(rater)
            press(page, "Enter", "a.card")
            press(page, "Enter", ".ask, .end")
        return page

    yield opened
    browser.close()  # First, so that a fault which is still on its way counts.
    assert not faults


def press(page, key, then=None):
    page.keyboard.press(key)
    page.wait_for_selector(f"{IDLE} :is({then})" if then else IDLE)


def asked(page):
    return page.inner_text("h1"), page.inner_text(".ask h2")


def test_two_raters_finish_a_queue_through_a_killed_server(visit, workdir, unused_port):
    graded = autorel.annotate(new_rows(4).groupby("query").head(3), workdir=workdir)
    autorel.review(graded, workdir=workdir, output="audit.csv", pick="queries")
    command, given = [*AUTOREL, "serve", f"workdir={workdir}", f"port={unused_port}", "overlap=0.5"], []

    def grade(name):
        given.append((*asked(pages[name]), name, len(given) % len(GRADES)))
        pages[name].keyboard.press(str(given[-1][-1]))

    with started(*command) as (process, url):
        pages = {name: visit(url, name) for name in ("ann", "bob")}
        for name in [*pages] * 2:
            grade(name)
            pages[name].wait_for_selector(IDLE)
        # The server stores ann's next grade, and is killed before its reply reaches her. It never gets bob's.
        pages["ann"].route(
            "**/mark", lambda route: (route.fetch(), process.kill(), process.wait(), route.abort()), times=1
        )
        for name, page in pages.items():
            grade(name)
            page.wait_for_selector("#status.fault:has-text('Not saved yet')")
            page.keyboard.press("4")  # It must not land on the next product.
    assert len(stored(workdir)) == 5

    with started(*command):
        for page in pages.values():
            page.wait_for_selector(IDLE)
        before = asked(pages["bob"])
        pages["bob"].reload()
        pages["bob"].wait_for_selector(f"{IDLE} .ask")
        assert asked(pages["bob"]) == before
        for name in [*pages] * 20:
            if pages[name].query_selector(".end"):
                press(pages[name], "Enter")
            else:
                grade(name)
                pages[name].wait_for_selector(IDLE)
            if all("nothing left" in page.inner_text(".progress") for page in pages.values()):
                break
        assert "12 of 12 pairs graded · nothing left" in pages["ann"].inner_text(".progress")
    kept = stored(workdir).explode(["raters", "ratings"])[["query", "title", "raters", "ratings"]]
    assert Counter(kept.itertuples(index=False, name=None)) == Counter(given) and len(given) == 12 + 6


def test_the_keyboard_grades_skips_undoes_and_settles_a_dispute(visit, serve, workdir):
    Path("rubric.txt").write_text("Be strict.")
    url = serve(workdir, input=new_rows(1), settle=0, overlap=1, rubric="rubric.txt").base_url
    page = visit(url, "ann")
    first = asked(page)
    assert page.inner_text("details p") == "Be strict." and page.locator(".suggested").count() == 5
    press(page, "r")
    assert not page.is_visible("details p")
    press(page, "s")
    assert asked(page) != first
    page.reload()
    page.wait_for_selector(f"{IDLE} .ask")
    press(page, "u")
    assert asked(page) == first
    press(page, "ArrowDown")
    chosen = asked(page)
    press(page, "3")
    assert chosen != first and stored(workdir)[["title", "label"]].values.tolist() == [[chosen[1], GRADES[3]]]
    press(page, "3", ".settled")
    press(page, "3")
    assert len(stored(workdir)) == 2
    press(page, "Enter", ".end")

    other = visit(url, "bob")
    assert not other.locator(".chip").count()
    press(other, "3")
    press(other, "0")
    press(page, "Enter")
    page.click("text=Disputes (1)")
    page.wait_for_selector(f"{IDLE} .dispute")
    assert page.locator(".votes .chip").all_inner_texts() == [f"ann: {GRADES[3]}", f"bob: {GRADES[0]}"]
    grades = stored(workdir)
    press(page, "u")  # The last grade was not given here, so it must not vanish unseen.
    assert stored(workdir).equals(grades)
    press(page, "0")
    assert "No pair is in dispute" in page.inner_text("main")
    press(page, "u", ".dispute")
    press(page, "q", "a.card")
    page.goto(f"{url}/#gone")
    assert "no such queue" in page.inner_text(f"{IDLE} .notice") and page.is_visible("a.card")


def test_on_a_phone_text_stays_text_and_images_load_only_if_asked_for(visit, serve, workdir):
    markup = "<img src=x onerror=document.write(1)><b>bold</b>"
    picture = f"{serve(workdir).base_url}/picture.png"
    rows = pd.DataFrame({"query": markup, "title": [markup + "w" * 200, "b"], markup: markup, "picture": picture})
    page = visit(serve(workdir, input=rows, suggest=False).base_url, markup, **PHONE)
    assert page.inner_text("h1") == page.inner_text("dt") == page.inner_text("dd") == markup
    assert not page.locator("img, b").count() and page.evaluate("document.documentElement.scrollWidth") == 360
    for button in page.locator(".controls button").all():
        box = button.bounding_box()
        assert box["y"] + box["height"] <= 640 and box["height"] >= 36
    page.locator("button.grade").last.tap()
    page.wait_for_selector(IDLE)
    assert list(stored(workdir)["label"]) == [GRADES[-1]]

    page = visit(serve(workdir, input=rows, suggest=False, images="picture").base_url, markup)
    assert page.get_attribute(".ask img", "src") == picture


def test_the_apis_page_and_the_reports_open_offline(visit, serve, fitted):
    url = serve(fitted).base_url
    assert "/v1/grade" in visit(f"{url}/docs").inner_text(".opblock")
    assert visit(f"{url}/reports/report/report.html").locator("svg").count()
