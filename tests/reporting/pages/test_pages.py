"""The pages, in headless Chromium."""

import pytest
from playwright.sync_api import expect
from records import HOSTILE, case, record, result

from testrunner.model import Omission, Peaks, Piece
from testrunner.protocol.journal import Outcome
from testrunner.record import Attempt, RankReport, Warned
from testrunner.reporting import folder, tables


@pytest.fixture
def report(visit, tmp_path):
    def go(*results, **fields):
        folder.write_reports(record(*results, **fields), tmp_path, None)
        return visit(tmp_path / "report.html")

    return go


def listed(page):
    return [text.splitlines()[0] for text in page.locator("#cases td.name").all_inner_texts()]


RANKS = (RankReport(1, Outcome.FAILED, "E the cause", "out of 1"), RankReport(0, Outcome.CRASHED, "waiting"))
MIXED = (
    result(case("a.py::quick"), case("a.py::slow", seconds=3), case("a.py::gpu", "skipped", reason="no GPU")),
    result(
        case("b.py::sum", "failed", ranks=RANKS), attempts=[Attempt(0, 1, lane=1, logs=("logs/b 1.log",))]
    ),
)


def test_failures_come_first_with_a_tab_for_each_rank(report):
    page = report(*MIXED)
    assert page.title() == "Failed: 1 failed, 2 passed, 1 skipped"
    assert page.locator("h2").first.inner_text() == "Failures"
    assert page.get_by_role("tab").all_inner_texts() == ["rank 1: failed", "rank 0: crashed"]
    assert page.locator("pre").all_inner_texts() == ["E the cause", "out of 1"]
    assert page.locator(".rerun code").inner_text() == "testrunner b.py::sum"
    assert page.locator(".rerun a").get_attribute("href") == "./logs/b%201.log"


def test_a_flaky_case_shows_its_failed_try(report):
    page = report(result(case("a.py::t", earlier=(case("a.py::t", "failed", detail="E once"),))))
    assert page.locator("h1").inner_text() == "Passed"
    assert page.locator("pre").inner_text() == "E once"


def test_search_filters_and_order(report):
    page = report(*MIXED)
    assert listed(page)[0] == "b.py::sum"
    page.get_by_label("Order").select_option("Slowest first")
    assert listed(page)[0] == "a.py::slow"
    page.get_by_label("Search cases").fill("NO gpu")
    assert listed(page) == ["a.py::gpu"]
    page.get_by_role("button", name="Show all").click()
    page.locator("#cases").get_by_role("button", name="passed").click()
    assert listed(page) == ["a.py::slow", "a.py::quick"]


def test_the_keyboard_is_enough(report):
    page = report(*MIXED)

    def tab_to(selector):
        for _ in range(30):
            page.keyboard.press("Tab")
            if page.evaluate("selector => document.activeElement.matches(selector)", selector):
                return
        pytest.fail(f"Tab does not reach {selector}")

    tab_to("[role=tab]")
    page.keyboard.press("ArrowRight")
    assert page.locator("pre").inner_text() == "waiting"
    tab_to(".bar")
    page.keyboard.press("ArrowRight")
    page.keyboard.press("Enter")
    assert listed(page) == ["b.py::sum"]
    tab_to("#cases .link")
    page.keyboard.press("Enter")
    tab_to("#skipped summary")
    page.keyboard.type("/quick")
    assert listed(page) == ["a.py::quick"]


def test_what_was_skipped_is_grouped_by_reason(report):
    omissions = tuple(Omission(f"{name}.py", "impact", "no change reaches it") for name in "xy")
    rows = report(*MIXED, omissions=omissions).locator("#skipped tbody tr").all_inner_texts()
    assert [" ".join(row.split()) for row in rows] == ["left out no change reaches it 2", "skipped no GPU 1"]


def test_a_merge_shows_each_shard_against_its_plan(visit, tmp_path):
    shards = [record(result(case(f"{n}.py::t", seconds=n), estimate=2), shard=(n, 4)) for n in (1, 2, 4)]
    folder.write_merged(shards, ["shard 3 is missing"], tmp_path, None)
    page = visit(tmp_path / "report.html")
    assert page.locator("header .notice").inner_text() == "shard 3 is missing"
    assert page.locator("#time tbody tr").nth(2).inner_text().split()[-2:] == ["2.00s", "4.00s"]
    widths = [bar.bounding_box()["width"] for bar in page.locator(".bar").all()]
    assert [width / widths[0] for width in widths] == pytest.approx([1, 2, 4], rel=0.01)


def column(page, heading):
    place = page.locator("#time th").all_text_contents().index(heading) + 1
    return page.locator(f"#time td:nth-child({place})").all_inner_texts()


def test_jobs_show_their_peak_memory_and_sort_by_it(report):
    crowded = Attempt(0, 1, peaks=Peaks(3 * 2**30), gave_way=True, ending="used a reserved GPU")
    hungry = result(case("a.py::t"), attempts=[crowded, Attempt(1, 1, peaks=Peaks(900 * 2**20))])
    small = result(case("b.py::t"), attempts=[Attempt(2, 3, peaks=Peaks(500 * 2**20, 2 * 2**30, 1))])
    unmeasured = result(case("c.py::t", seconds=9))
    page = report(hungry, small, unmeasured)
    assert (column(page, "Memory"), column(page, "GPU memory")) == (["-", "500M", "3.0G"], ["-", "2.0G", "-"])
    page.get_by_role("button", name="Memory", exact=True).click()
    assert column(page, "Memory") == ["3.0G", "500M", "-"]
    assert "used a reserved GPU, so the job ran again alone" in column(page, "Job")[0]
    assert "peak memory 3.0G; used a reserved GPU" in page.locator(".bar.gave-way").get_attribute("title")
    for job, headings in ((hungry, ["Memory"]), (unmeasured, [])):
        assert report(job).locator("#time th", has_text="memory").all_inner_texts() == headings


def test_a_bar_is_labelled_with_its_file_and_piece(report):
    page = report(result(case("tests/a.py::t"), variant="gloo", piece=Piece(1, 2, ())))
    assert page.locator(".bar").inner_text() == "a.py@gloo (1/2)"


def test_light_and_dark(report):
    page = report()
    brightness = {}
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        brightness[scheme] = int(
            page.evaluate("getComputedStyle(document.body).backgroundColor")[4:].split(",")[0]
        )
    assert brightness["dark"] < 50 < 200 < brightness["light"]
    assert page.locator("h1").inner_text() == "No tests"


def test_a_large_run_draws_little_and_finds_everything(report):
    page = report(result(*(case(f"a.py::t{n}", "passed" if n % 100 else "failed") for n in range(100_000))))
    assert page.evaluate("document.querySelectorAll('*').length") < 1000
    page.locator("#cases .more").click()
    assert len(listed(page)) == 30
    page.get_by_label("Search cases").fill("t99999")
    assert listed(page) == ["a.py::t99999"]


def assert_inert(page):
    assert page.evaluate("window.pwned") is None
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 2)
    text = page.locator("main").text_content() + page.locator("header").text_content()
    assert r"<img src=x onerror='window.pwned=1'><!--<script>[bold red]&amp;]]>\x1b]0" in text
    assert text.replace("\n", "").isprintable()


def test_users_text_stays_text_in_the_report(report):
    ranks = (RankReport(0, Outcome.FAILED, HOSTILE, HOSTILE),)
    attempt = Attempt(0, 1, worker=HOSTILE, note=HOSTILE, leftovers=(HOSTILE,), logs=("javascript:pwned=1",))
    cases = case(HOSTILE, "failed", reason=HOSTILE, ranks=ranks), case(HOSTILE, "skipped", reason=HOSTILE)
    facts = dict.fromkeys(["commit", "branch", "history_key"], HOSTILE)
    lists = {
        "notes": (HOSTILE,),
        "problems": (HOSTILE,),
        "omissions": (Omission(HOSTILE, "select", HOSTILE),),
    }
    page = report(result(*cases, variant=HOSTILE, attempts=[attempt]), **facts, **lists)
    page.locator(".bar").hover()
    assert_inert(page)
    assert page.locator(".rerun a").evaluate("link => link.protocol") == "file:"


def test_the_trend_page_marks_the_range_and_keeps_text_inert(visit, tmp_path):
    step = {"before": 1, "after": 2, "ratio": 2, "last_fast": "b", "first_slow": "c"}
    row = {"job": HOSTILE, "cases_before": 1, "cases_after": 1, **step}
    series = [tables.JobTimes(HOSTILE, list("abcd"), [1, 1, 2, 2])]
    (tmp_path / "t.html").write_bytes(
        tables.as_page(tables.StatsTable("trend", HOSTILE, [], [row], 1, "", series))
    )
    page = visit(tmp_path / "t.html")
    assert_inert(page)
    assert page.locator(".trend code").inner_text() == "git log b..c"
    assert [each.get_attribute("class") for each in page.locator("circle").all()] == ["plain"] * 2 + [
        "bad"
    ] * 2


def test_warnings_are_listed_as_text(report):
    page = report(*MIXED, warnings=(Warned("UserWarning: <b>old</b>", "a.py:3", 2),))
    assert "<b>old</b>" in page.locator("#warnings").inner_text()
    assert "a.py:3" in page.locator("#warnings").inner_text()


def controls(page):
    pressed = page.locator("#cases [aria-pressed=true]").all_inner_texts()
    return page.get_by_label("Search cases").input_value(), page.get_by_label("Order").input_value(), pressed


def test_the_address_keeps_the_search_filters_and_orders(report, visit, tmp_path):
    page = report(*MIXED)
    page.locator("#time").get_by_role("button", name="Cases", exact=True).click()
    page.get_by_label("Search cases").press_sequentially("a.py")
    page.get_by_label("Order").select_option("Slowest first")
    page.locator("#cases").get_by_role("button", name="skipped").click()
    page.get_by_role("link", name="Failures").click()
    page.reload()
    assert (controls(page), listed(page)) == (("a.py", "slowest", ["skipped"]), ["a.py::gpu"])
    assert page.locator("[aria-sort=descending]").inner_text() == "Cases"
    page.go_back()
    page.go_back()
    assert (controls(page), listed(page)[:2]) == (("a.py", "slowest", []), ["a.py::slow", "a.py::quick"])
    page.go_back()
    page.go_back()
    assert (controls(page), len(listed(page))) == (("", "", []), 4)
    visit(tmp_path / "report.html", "#order=constructor&status=x&sort=%&failure=gone&q=<img>")
    assert (controls(page), listed(page)) == (("<img>", "", []), [])


def test_a_failure_opens_from_the_search_results_and_by_its_link(report, visit, tmp_path):
    page = report(result(*(case(f"a.py::t[{n} &#]", "failed", detail=f"E cause {n}") for n in range(50))))
    page.get_by_label("Search cases").fill("[42")
    page.locator("#cases").get_by_role("link").click()
    expect(page.get_by_text("E cause 42")).to_be_in_viewport()
    own = page.locator(".failure", has_text="E cause 42").get_by_role("link").get_attribute("href")
    page.go_back()
    expect(page.locator("#cases td.name")).to_be_in_viewport()
    page.locator("#failures .more").click()
    page.locator("#failures .more").click()
    assert page.locator(".failure").count() == 50
    page.goto("about:blank")
    expect(visit(tmp_path / "report.html", own).get_by_text("E cause 42")).to_be_in_viewport()


@pytest.mark.parametrize("topic", ["flaky", "trend"])
def test_statistics_are_readable_on_a_phone(visit, tmp_path, topic):
    name = "tests/distributed/test_collectives.py"
    row = {"job": name, "flakes": 3, "runs": 1200, "rate": 0.25, "last_seen": "2027-01-01"}
    row |= {"before": 61, "after": 200, "ratio": 3, "cases_before": 10, "cases_after": 12}
    row |= {"last_fast": "b" * 40, "first_slow": "c" * 40}
    series = [tables.JobTimes(name, ["b" * 40, "c" * 40], [61, 200])] * (topic == "trend")
    (tmp_path / "t.html").write_bytes(tables.as_page(tables.StatsTable(topic, "", [], [row], 1, "", series)))
    page = visit(tmp_path / "t.html")
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.locator("td.name").bounding_box()["height"] < 45
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    assert all(label.bounding_box()["height"] > 10 for label in page.locator("svg text:visible").all())
