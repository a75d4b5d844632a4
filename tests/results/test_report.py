"""The report, as Chromium shows it on a laptop's screen."""

import base64
import shutil
from xml.etree import ElementTree

import pytest

from domainbed import catalog
from domainbed.scripts import report
from tests.results.sweeps import flat_run, name_variants, noisy_sweep, record, write_run

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        pytest.skip("chromium is not on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-background-networking"])


@pytest.fixture
def show(browser):
    """Write a sweep's report and open it. It must raise no error and load nothing but itself."""
    context = browser.new_context(viewport={"width": 1280, "height": 720})
    trouble = []

    def open_report(sweep, *flags):
        assert report.main(["--input_dir", str(sweep), *flags]) == 0
        page, address = context.new_page(), (sweep / "report.html").as_uri()
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("console", lambda message: trouble.append(message.text))
        page.on("request", lambda r: r.url.startswith(("data:", address)) or trouble.append(r.url))
        page.goto(address)
        assert page.evaluate("document.documentElement.scrollWidth") <= 1280
        return page

    yield open_report
    context.close()
    assert not trouble


def visible_rows(page, section):
    rows = page.locator(f"{section} tbody tr:visible").all_inner_texts()
    return [[cell.strip() for cell in row.split("\t")] for row in rows]


def test_domainbeds_sweep_shows_its_published_numbers(vlcs, show):
    page = show(vlcs)
    assert visible_rows(page, ".overview") == [["ERM", "78.3", "77.1", "77.8"]]
    assert visible_rows(page, ".accuracy")[0][:3] == ["ERM", "98.0 ± 0.2", "64.2 ± 0.8"]
    page.locator(".accuracy").get_by_role("button", name="oracle").click()
    assert visible_rows(page, ".accuracy")[0][:3] == ["ERM", "96.9 ± 1.0", "65.9 ± 0.5"]
    assert "Nothing" in page.inner_text("#missing") and "No confusion matrix" in page.inner_text(".training")


def test_differences_and_hindsight_by_hand(tmp_path, show):
    gains = {
        "ERM": (0, 0, 0),
        "Up": (0.04, 0.05, 0.06),
        "Unsure": (-0.1, 0, 0.13),
        "Down": (-0.2, -0.21, -0.22),
    }
    for algorithm, by_trial in gains.items():
        for trial, gain in enumerate(by_trial):
            # Validation prefers step 2, which is 10 points below the best; ranks are 1 2 3 against 1 3 2.
            steps = [(0.3, 0.1), (0.6, 0.2), (0.5, 0.3)]
            pairs = [[(test + gain + trial / 10, 0), (1, out), (1, out)] for test, out in steps]
            write_run(
                tmp_path, [record(i, p, algorithm=algorithm, trial_seed=trial) for i, p in enumerate(pairs)]
            )
    page = show(tmp_path, "--selection", "iid")
    up, unsure, down = visible_rows(page, ".differences")
    assert up == ["Up", "+5.0", "", "+2.5 to +7.5", "3 of 3", "better"]  # 5 ± 4.303 × 1 / √3
    assert (unsure[-1], down[-1]) == ("within noise", "worse")
    assert visible_rows(page, ".selection")[0][3:] == ["10.0", "", "unknown: all tie", "0.50", "12"]
    assert "hindsight" in page.inner_text(".selection h2") and "holds out 1, 2" in page.inner_text("#missing")


def test_trial_means_that_agree_by_chance_are_not_called_worse(tmp_path, show):
    for trial, gains in enumerate([(-6, 8, -4, 0.8), (8, -6, 1, -4), (-5, 3, 6, -5.4)]):
        for env, gain in enumerate(gains):
            flat_run(tmp_path, 0.5, [env], n_envs=4, trial_seed=trial)
            flat_run(tmp_path, 0.5 + gain / 100, [env], n_envs=4, trial_seed=trial, algorithm="IRM")
    (row,) = visible_rows(show(tmp_path, "--selection", "iid"), ".differences")
    assert row == ["IRM", "−0.3", "", "−3.8 to +3.2", "6 of 12", "within noise"]  # ± 2.201 × 5.51 / √12


def test_tied_trials_give_no_verdict(tmp_path, show):
    for trial in range(2):
        flat_run(tmp_path, 0.5, trial_seed=trial)
        flat_run(tmp_path, 0.6, trial_seed=trial, algorithm="IRM")
    (row,) = visible_rows(show(tmp_path, "--selection", "iid"), ".differences")
    assert row == ["IRM", "+10.0", "", "unknown: all tie", "2 of 2", "needs more trials"]


def test_gaps_come_first_and_notes_are_never_cut_off(tmp_path, show):
    for seed in range(10):
        flat_run(tmp_path, 0.5, hparams_seed=seed, done=False)
    page = show(tmp_path)
    assert page.inner_text("#missing").index("holds out 1, 2") < page.inner_text("#missing").index(
        "is unfinished"
    )
    page.get_by_text("more notes").click()
    assert page.inner_text("#missing").count("is unfinished") == 10
    assert page.eval_on_selector_all(
        "#missing ul", "all => all.every(ul => ul.scrollHeight <= ul.clientHeight)"
    )


def test_a_perfect_curve_stays_within_100_and_marks_keep_their_looks(tmp_path, show):
    flat_run(tmp_path, 1.0)
    marks = []
    for methods in (["oracle"], ["iid", "oracle"]):
        curves = show(tmp_path, "--selection", *methods).locator("figure").first
        marks.append(curves.locator(".legend li", has_text="oracle").inner_html())
    assert marks[0] == marks[1] and "step 0" in curves.inner_text()
    svg = ElementTree.fromstring(
        base64.b64decode(curves.locator("img").get_attribute("src").partition(",")[2])
    )
    ticks = [tick for tick in svg.iter() if tick.get("id", "").startswith("ytick")]
    heights = [float(next(tick.iterfind(".//{*}text")).text) for tick in ticks]
    assert min(heights) <= 96 and max(heights) == 100


def test_every_figure_is_drawn_and_names_stay_text(tmp_path, show):
    names = ["<b>", "=1+1", "a_b & c%", r"$\oops$ 歩く"]
    algorithm = "</script><script>console.log(1)</script>\"'ParetoADS"
    page = show(noisy_sweep(tmp_path / "<i>", [algorithm, "ERM"], "<u>", names, names))
    assert page.inner_text("h1") == "<i>" and page.inner_text(".overview h2 span") == "<u>"
    assert page.locator(".accuracy thead th:visible").all_inner_texts()[1:5] == names
    assert page.locator("summary").all_inner_texts() == ["ERM", algorithm]
    assert page.locator("script").count() == 1
    images = page.locator("details").last.locator("img").all()
    assert len(images) == 7
    for image in images:
        image.scroll_into_view_if_needed()
        assert image.evaluate("image => image.decode().then(() => image.naturalWidth)") > 0
    confusion = ElementTree.fromstring(base64.b64decode(images[-1].get_attribute("src").partition(",")[2]))
    assert {f"{name} · trial 0" for name in names} <= set(confusion.itertext())
    assert visible_rows(page, ".macro-f1")[0][:2] == ["iid", "89.9"]  # (16/18 + 20/22) / 2


def test_forty_algorithms_sort_and_start_folded(tmp_path, show):
    for index, algorithm in enumerate(catalog.ALGORITHMS[:40]):
        flat_run(tmp_path, index / 100, algorithm=algorithm, dataset="Mine", n_envs=2, test_envs=[1])
    page = show(tmp_path, "--by_source", "--baseline", "Fish")
    assert page.locator("details").count() == 40 and page.locator("details[open]").count() == 0
    assert visible_rows(page, ".differences")[-1] == ["ERM", "−2.0", "", "–", "0 of 1", "needs 2 pairs"]
    page.locator(".overview").get_by_text("IRM", exact=True).click()
    assert page.inner_text("details[open] summary") == "IRM"
    page.locator(".overview").get_by_text("iid").click()
    assert [row[0] for row in visible_rows(page, ".overview")] == list(reversed(catalog.ALGORITHMS[:40]))


def test_a_running_sweep_of_several_datasets(tmp_path, show):
    flat_run(tmp_path, 0.25)
    running = flat_run(tmp_path, 0.75, dataset="SimulatedWearable", n_envs=4, done=False)
    with open(running / "results.jsonl", "a") as file:
        file.write('{"args": {')
    page = show(tmp_path)
    assert "Simulated data: SimulatedWearable" in page.inner_text("header")
    assert "torn last line" in page.inner_text("#missing") and "1 run unfinished" in page.inner_text(".facts")
    page.select_option("#sheet", "Averages")
    assert visible_rows(page, ".accuracy")[0][:4] == ["ERM", "25.0", "75.0", "50.0"]
    assert "Debug28 on 0" in page.inner_text(".accuracy thead:visible")  # each has one target of several


def test_variants_compete_and_are_counted(tmp_path, show):
    name_variants(tmp_path, "default", "wide")
    flat_run(tmp_path / "default", 0.5)
    flat_run(tmp_path / "wide", 0.6)
    page = show(tmp_path, "--selection", "iid", "--compete")
    assert visible_rows(page, ".overview") == [["ERM", "60.0"]]
    assert visible_rows(page, ".chosen") == [["ERM", "0"], ["ERM (wide)", "1"]]


def test_a_damaged_file_of_choices_is_named(tmp_path, show):
    (flat_run(tmp_path, 0.5) / "selected.json").write_text("{")
    assert "selected.json" in show(tmp_path).inner_text("#missing")


def test_a_sweep_with_nothing_to_tabulate(tmp_path, show):
    flat_run(tmp_path, 0.5, test_envs=[])
    assert "trained on every environment" in show(tmp_path).inner_text("#missing")


def test_bad_flags_write_nothing(tmp_path, capsys):
    flat_run(tmp_path, 0.5)
    assert report.main(["--input_dir", str(tmp_path), "--baseline", "erm"]) == 2
    assert report.main(["--input_dir", str(tmp_path), "--output", str(tmp_path / "no" / "r.html")]) == 2
    first, second = capsys.readouterr().err.splitlines()
    assert "Did you mean ERM" in first and "--output" in second
    assert not list(tmp_path.rglob("*.html"))
