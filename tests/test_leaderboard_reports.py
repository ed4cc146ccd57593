"""The exports, and the page in a real browser."""

import csv
import html
import shutil
from dataclasses import replace
from urllib.parse import urlencode

import numpy as np
import pytest
from markdown_it import MarkdownIt
from msgspec import structs

from coalition_gym import make_market
from coalition_gym.cli.terminal import print_output
from coalition_gym.evaluation.leaderboard import Board, make_suite
from coalition_gym.evaluation.leaderboard.entry import Failure
from coalition_gym.report.leaderboard import save_reports
from coalition_gym.report.leaderboard.tables import (
    build_paired_test_sheet,
    build_ranking_sheet,
    build_terminal_report,
)
from test_leaderboard_statistics import draw_noise, make_synthetic_entry, make_synthetic_suite

# Best first. As text, these regrets would sort otherwise.
REGRETS = {
    "<img src=x onerror=document.title='owned'>": 2,
    '=HYPERLINK("x");=1+1': 9,
    "</script></title></svg><script>document.title='owned'</script>": 80,
    "a|b *c* [red]d[/red] [e](f) `g` &amp; {{ 7*7 }} :smile: \\": 1100,
    "long" * 40: 12_000,
}
NAMES = list(REGRETS)
ONE_SEED_NAME, REASON = "Üñí 名前", "ValueError: <b>bold</b> | [red]"


@pytest.fixture(scope="module")
def board(tmp_path_factory):
    suite = make_synthetic_suite()
    entries = [
        make_synthetic_entry(suite, name, regret * draw_noise(regret)) for name, regret in REGRETS.items()
    ]
    entries += [
        make_synthetic_entry(suite, ONE_SEED_NAME, 20_000, seeds=1),
        make_synthetic_entry(suite, "<i>broken", 1),
    ]
    entries[-1].runs = {position: entries[-1].runs[position] for position in range(4)}
    entries[-1].add_runs({}, Failure(4, "error", REASON))
    entries[0].summary = "<img src=x> Sees prices."
    entries[1].runs[0] = structs.replace(entries[1].runs[0], pretrained=True)
    board = Board.from_entries(entries, tmp_path_factory.mktemp("board"))
    save_reports(board)
    return board


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("no chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture(scope="module")
def tab(browser):
    """One page for all tests, with the URLs that it requests and its errors."""
    with browser.new_context(offline=True) as context:
        page, requests, errors = context.new_page(), [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: errors.append(message.text))
        yield page, requests, errors


@pytest.fixture
def page(tab, board):
    page, requests, errors = tab
    requests.clear()
    page.set_viewport_size({"width": 1280, "height": 720})
    page.emulate_media(media="screen")
    page.goto(url := (board.directory / "leaderboard.html").as_uri())
    yield page
    assert ({request.partition("?")[0] for request in requests}, errors) == ({url}, [])


def read_csv(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_csv_holds_the_statistics_and_no_formula(board):
    ranking = read_csv(board.directory / "ranking.csv")
    assert [row["seeds"] for row in ranking] == ["20"] * 5 + ["1"] * 6 + ["20"]
    del ranking[5:10]  # The same five agents on the first seed.
    assert [row["agent"] for row in ranking] == [
        NAMES[0],
        f"'{NAMES[1]}",
        *NAMES[2:],
        ONE_SEED_NAME,
        "<i>broken",
    ]
    assert (ranking[-1]["status"], ranking[-1]["notes"]) == ("failed", f"failed on flat, seed 1: {REASON}")
    assert {row["suite"] for row in ranking} == {board.suite.label}
    row, regrets = read_csv(board.directory / "scenarios.csv")[1], 2 * draw_noise(2)[:, 1]
    assert row["scenario"] == "flat"
    statistics = [
        float(row[name]) for name in ("mean_regret", "decile_5", "ends_on_best", "seconds_per_decision")
    ]
    assert statistics == pytest.approx([regrets.mean(), np.median(regrets), 0.2, 1e-6])
    assert [row["separated"] for row in read_csv(board.directory / "comparisons.csv")] == ["True"] * 10


def test_names_are_escaped_in_markdown_and_the_terminal(board, capsys):
    tokens = MarkdownIt().enable("table").parse((board.directory / "leaderboard.md").read_text("utf-8"))
    texts = [child.content for token in tokens for child in token.children or () if child.type == "text"]
    assert {*NAMES, ONE_SEED_NAME, "Ranking on the first seed:", "<i>broken"} <= set(texts)
    print_output(*build_terminal_report(board))
    output = capsys.readouterr().out
    assert all(text in output for text in [*NAMES[:4], REASON, "Custom results", "only 1 of the 20 seeds"])


@pytest.mark.parametrize("market", [{"values": [0]}, {"max_size": 1}])
def test_a_market_with_nothing_to_learn_is_reported(tmp_path, market):
    suite = make_suite(scenarios=make_market(**market), seeds=1, horizon=1)
    page, *_ = save_reports(Board.from_entries([make_synthetic_entry(suite, "a", 0, random=0)], tmp_path))
    assert "nan" not in page.read_text("utf-8")


def test_a_board_of_failures_alone_is_reported(board, tmp_path):
    page, *_ = save_reports(Board.from_entries(board.unranked, tmp_path))
    assert "No agent has finished" in page.read_text("utf-8")


def test_scores_and_leads_show_the_digits_that_distinguish_them(tmp_path):
    suite, regrets = make_synthetic_suite(), 11_000 * draw_noise(0)
    entries = [make_synthetic_entry(suite, "a", regrets), make_synthetic_entry(suite, "b", regrets * 1.002)]
    board = Board.from_entries(entries, tmp_path)
    first, second = build_ranking_sheet(*board.groups).texts[1:]
    assert (first[1], second[1]) == ("1", "2")
    assert float(first[2]) > float(second[2])
    *_, interval, _, separated = build_paired_test_sheet(*board.groups).texts[1]
    assert (float(interval.split()[0]) > 0, separated) == (True, "yes")


def test_the_page_explains_itself(page):
    page_text = " ".join(page.inner_text("body").split())
    for phrase in (
        "second-price auction",
        "Regret is the expected gain lost",
        "tests are paired",
        "<img src=x> Sees prices.",
        "Many sizes are nearly best.",
        'run_leaderboard(["bandits", "my_agent.py"], suite)',
        "pip install .",
        "[0] won, [1] winning_bid",
        "Like bidders means",
        "Ends on best is the share",
        "* fewer seeds",
        "† frozen or pretrained",
        "regret (log scale)",
        "size n (log scale)",
    ):
        assert phrase in page_text
    row_headers = page.locator("#ranking table").last.locator("tbody th").all_text_contents()
    assert (row_headers[0], row_headers[1], row_headers[5]) == (NAMES[0], f"{NAMES[1]}†", f"{ONE_SEED_NAME}*")
    for url in page.locator("a").evaluate_all("elements => elements.map(a => a.getAttribute('href'))"):
        assert page.locator(url).count() if url[0] == "#" else url.endswith(".csv")


def test_names_are_escaped_on_the_page(page):
    assert page.locator(".chips bdi").all_text_contents() == [*NAMES, ONE_SEED_NAME]
    assert REASON in page.inner_text(".remarks")
    assert "Custom results" in page.inner_text("header")
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 1)
    assert page.title().startswith("Coalition auction leaderboard")


def test_tables_sort_best_first_and_intervals_by_their_lower_end(page):
    def sort_table(section, header):
        table = page.locator(f"{section} table").first
        table.locator("thead").get_by_role("button", name=header).press("Enter")
        return table.locator("tbody bdi").all_text_contents()

    assert page.locator("[aria-sort]").count() == page.locator("table").count()
    assert sort_table("#ranking", "score") == NAMES
    assert sort_table("#ranking", "score") == NAMES[::-1]
    assert sort_table("#ranking", "95% interval") == sort_table("#ranking", "rank") == NAMES
    assert sort_table("#ranking", "rank") == NAMES[::-1]
    assert sort_table("#heat-map", "agent")[-2:] == NAMES[3:]
    assert sort_table("#heat-map", "flat") == NAMES
    assert page.locator("#heat-map [aria-sort=ascending]").first.text_content() == "flat"
    interval_cells = page.locator("td", has_text=" to ").evaluate_all(
        "elements => elements.map(td => [td.textContent, td.dataset.order])"
    )
    assert len(interval_cells) > 30
    for text, sort_key in interval_cells:
        assert float(text.split()[0].replace(",", "")) == pytest.approx(float(sort_key), rel=0.01, abs=0.005)


def get_styles(page, selector, name):
    return page.locator(selector).evaluate_all(
        f"elements => elements.map(element => getComputedStyle(element).{name})"
    )


def test_a_selection_is_highlighted_everywhere_persists_on_reload_and_can_be_cleared(page):
    for selector in (".regret .line", ".regret .band", ".market g[data-agent]:has(circle)"):
        assert page.locator(selector).count() == (5 + 6) * 3
    page.locator(".chips button").nth(1).click()
    page.locator("#ranking tbody button").nth(3).click()
    page.reload()
    assert page.locator("#heat-map tr:has(.picked) bdi").all_text_contents() == [NAMES[1], NAMES[3]] * 2
    assert page.locator(".chips [aria-pressed=true] bdi").all_text_contents() == [NAMES[1], NAMES[3]]
    lines = "#scenario-1 > details .regret g"
    assert get_styles(page, lines, "opacity") == ["0.35"] * 4 + ["1"] * 2  # Selected agents are drawn last.
    assert get_styles(page, f"{lines} .line", "pointerEvents") == ["none"] * 4 + ["auto"] * 2
    page.get_by_role("button", name="Clear").click()
    page.reload()
    assert (page.locator(".picked").count(), get_styles(page, lines, "opacity")) == (0, ["1"] * 6)


def test_the_address_the_picks_and_the_menu_stay_in_step(page):
    def get_state():
        address = page.evaluate("location.search + location.hash")  # `page.url` is updated asynchronously.
        return address, page.locator(".chips .picked").count(), menu.input_value()

    menu = page.get_by_label("Go to a scenario")
    menu.focus()
    for _ in range(2):
        page.keyboard.press("ArrowDown")
    assert get_state() == ("#scenario-2", 0, "scenario-2")
    assert 0 <= page.locator("#scenario-2").bounding_box()["y"] < 100
    page.locator(".chips button").last.click()
    picked_state = (f"?{urlencode({'pick': ONE_SEED_NAME})}#scenario-2", 1, "scenario-2")
    assert get_state() == picked_state
    page.go_back()
    assert get_state() == ("#scenario-1", 0, "scenario-1")
    page.go_forward()
    assert get_state() == picked_state


def test_an_agent_with_fewer_seeds_is_named_above_the_ranking_and_drawn_when_picked(page):
    assert ONE_SEED_NAME in page.locator("#ranking p.warning").inner_text()
    page.locator(".chips button").first.click()
    assert page.locator(".regret g.picked:visible").count() == 3
    page.get_by_label("Go to a scenario").select_option("scenario-2")
    previous_top = page.locator("#scenario-2").bounding_box()["y"]
    page.locator(".chips button").last.click()
    assert page.locator(".regret g.picked:visible").count() == 3 * 3
    assert page.locator("#scenario-2").bounding_box()["y"] == pytest.approx(previous_top, abs=1)


@pytest.mark.parametrize(
    ("scenario", "action_text", "parameter"),
    [
        ("flat", "the size minus 1", "observed_segments"),
        ("half-budget", "the size, or 0 to skip", "budget_per_auction"),
        ("four-exchanges", "a size for each auction", "auction_count"),
        ("steady-and-wild", "a 0 or 1 for each campaign", "max_size"),
    ],
)
def test_the_page_gives_the_action_and_the_parameters_of_its_problem(
    scenario, action_text, parameter, tmp_path
):
    entry = make_synthetic_entry(make_suite(scenarios=[scenario], seeds=2, horizon=100), "agent", 1)
    page = save_reports(Board.from_entries([entry], tmp_path))[0].read_text("utf-8")
    assert f"which returns {action_text}" in " ".join(page.split())
    assert f"<code>{parameter}</code>" in page


def test_the_heat_map_counts_hidden_columns_on_a_phone_and_hides_none_in_print(page):
    from playwright.sync_api import expect

    region, note = page.locator("#heat-map .scroll").first, page.locator("#heat-map .overflow-note").first
    expect(note).to_be_hidden()
    page.set_viewport_size({"width": 390, "height": 844})
    expect(note).to_have_text("Columns 1–3 of 4: scroll for more →")
    region.evaluate("region => region.scrollBy(1000, 0)")
    expect(note).to_have_text("← Columns 2–4 of 4: scroll for more")
    page.emulate_media(media="print")
    assert region.evaluate("region => region.scrollWidth - region.clientWidth") <= 1


def test_the_papers_agents_are_named_as_such(tmp_path):
    suite = make_synthetic_suite(2)
    entries = [replace(make_synthetic_entry(suite, name, 5), agent=name) for name in ("lg", "gg(refresh=0)")]
    page = html.unescape(save_reports(Board.from_entries(entries, tmp_path))[0].read_text("utf-8"))
    assert "The paper's Local Greedy." in page
    assert "The paper's Greedy Grid." in page


def test_selected_agents_have_distinct_styles(tab, tmp_path):
    suite = make_synthetic_suite(2)
    board = Board.from_entries(
        [make_synthetic_entry(suite, f"twin {index}", 5) for index in range(12)], tmp_path
    )
    page, *_ = tab
    page.goto(save_reports(board)[0].as_uri())
    page.locator(".chips button").evaluate_all("elements => elements.forEach(chip => chip.click())")
    for name in ("stroke", "strokeDasharray"):
        assert len(set(get_styles(page, "#scenario-1 .picked .line", name))) == 12


COUNT_CLIPPED_CELLS = """region => {
  const name = region.querySelector("th").getBoundingClientRect();
  const edge = region.getBoundingClientRect().right;
  const crosses = (box, x) => box.left < x - 1 && box.right > x + 1;
  return [...region.querySelectorAll("td")].filter(cell => {
    const box = cell.getBoundingClientRect();
    return crosses(box, name.right) || crosses(box, edge) || cell.scrollWidth > cell.clientWidth;
  }).length;
}"""


@pytest.mark.parametrize(("width", "height"), [(320, 700), (390, 844), (844, 390), (1280, 700)])
def test_the_page_fits_the_screen_and_hides_nothing(page, width, height):
    page.set_viewport_size({"width": width, "height": height})
    assert page.evaluate("document.documentElement.scrollWidth") == width
    score = page.locator("#ranking .bar").first.bounding_box()
    assert score["x"] + score["width"] <= width
    for region in (page.locator("#ranking .scroll").first, page.locator("#heat-map .scroll").first):
        for distance in (0, 50, 1000):
            region.evaluate(f"region => region.scrollBy({distance}, 0)")
            assert region.evaluate(COUNT_CLIPPED_CELLS) == 0

    def get_covered_height():
        controls = page.locator(".controls").bounding_box()
        return max(controls["y"] + controls["height"], 0)

    page.get_by_label("Go to a scenario").select_option(label="flat")
    assert get_covered_height() <= page.locator("#scenario-2").bounding_box()["y"] < height / 4
    assert get_covered_height() < (1 if height < 400 else height / 5)
    summary = page.locator("#scenario-1 summary").first
    page.evaluate(f"scrollBy(0, {summary.bounding_box()['y'] - 2})")
    summary.focus()
    assert summary.bounding_box()["y"] >= get_covered_height()


def test_the_page_of_an_unregistered_problem_has_generic_text(board, tmp_path, monkeypatch):
    monkeypatch.setattr("coalition_gym.report.leaderboard.page.match_problem", lambda env_id: None)
    entries = [standing.entry for standing in board.standings]
    page = save_reports(Board.from_entries(entries, tmp_path))[0].read_text("utf-8")
    assert "what to send" in page
    assert "the size minus 1" not in page
