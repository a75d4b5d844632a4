"""docs/a-method-paper.md, run as it is written."""

import json
import re
import shlex
import shutil
import statistics
from collections import defaultdict

import pytest

from tests.support import REPOSITORY, run_command

pytestmark = pytest.mark.slow  # a whole study of 32 runs, command by command

EXAMPLES = REPOSITORY / "examples"
ROWS = ["ERM", "MeanMatch", "ParetoMeanMatch", "ParetoMeanMatch (unguided)"]


def blocks(language):
    page = (REPOSITORY / "docs/a-method-paper.md").read_text(encoding="utf-8")
    return re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("paper")
    shutil.copytree(EXAMPLES, folder / "examples")
    for line in "".join(blocks("sh")).replace("\\\n", "").splitlines():
        result = run_command(*shlex.split(line)[1:], cwd=folder)
        assert result.returncode == 0, result.stdout + result.stderr
    return folder


@pytest.fixture(scope="module")
def runs(project):
    """Each run's records, by the row of the table that it belongs to."""
    by_row = defaultdict(list)
    for path in project.glob("ablation/*/*/results.jsonl"):
        records = [json.loads(line) for line in path.read_text().splitlines()]
        unguided = records[0]["hparams"].get("pareto_guide") == "none"
        by_row[records[0]["args"]["algorithm"] + " (unguided)" * unguided].append(records)
    return by_row


def test_the_page_shows_the_example_files():
    assert (EXAMPLES / "my_method.py").read_text().endswith("\n\n".join(blocks("python")))
    assert blocks("toml") == [(EXAMPLES / "my_ablation.toml").read_text()]


def test_the_runs_used_the_penalty_its_guided_form_and_the_network(runs):
    assert {row: len(runs[row]) for row in runs} == dict.fromkeys(ROWS, 8)
    assert {records[0]["hparams"]["network"] for row in ROWS for records in runs[row]} == {"OneLayer"}
    assert all(records[-1]["means_loss"] > 0 for records in runs["MeanMatch"])
    for *_, last in runs["ParetoMeanMatch"]:
        assert last["omega_class"] + last["omega_means"] == pytest.approx(1)


def test_the_latex_table_holds_what_the_new_rule_selects(project, runs):
    def selected(records):
        best = max(records, key=lambda record: record["noisy_val_acc"])
        return 100 * best[f"env{best['args']['test_envs'][0]}_in_acc"]

    table = (project / "ablation.tex").read_text()
    assert r"\toprule" in table and r"\documentclass" not in table
    means = {row: statistics.mean(map(selected, runs[row])) for row in ROWS}
    for row in ROWS:
        *_, average, difference = re.search(rf"^{re.escape(row)} +&.*", table, re.MULTILINE)[0].split("&")
        assert float(re.search(r"[\d.]+", average)[0]) == pytest.approx(means[row], abs=0.051)
        assert ("bf" in average) == (round(means[row], 1) == round(max(means.values()), 1))
        if row != "ERM":
            shown = re.search(r"[-+][\d.]+", difference.replace("$", ""))[0]
            assert float(shown) == pytest.approx(means[row] - means["ERM"], abs=0.051)


def test_the_figure_is_written_as_pdf_and_svg(project):
    figure = project / "figures/SimulatedWearable_curves"
    assert figure.with_suffix(".pdf").read_bytes().startswith(b"%PDF")
    assert all(row in figure.with_suffix(".svg").read_text() for row in ROWS)
