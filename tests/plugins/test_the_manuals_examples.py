"""docs/adding-an-algorithm.md, run as it is written."""

import re
import shlex
import shutil

import pytest

from domainbed.hparams_registry import default_hparams, random_hparams
from domainbed.plugins import load_plugins
from domainbed.runs.folder import RunFolder
from domainbed.scripts import check_algorithm
from tests.support import REPOSITORY, run_command

EXAMPLES = REPOSITORY / "examples"


def blocks(language):
    page = (REPOSITORY / "docs/adding-an-algorithm.md").read_text(encoding="utf-8")
    return re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)


@pytest.mark.parametrize("file", ["flooding.py", "pareto_means.py"])
def test_the_page_shows_the_example_file(file):
    assert (EXAMPLES / file).read_text(encoding="utf-8").split('"""\n\n', 1)[1] in blocks("python")


def test_the_commands_do_what_the_page_says(tmp_path):
    shutil.copytree(EXAMPLES, tmp_path / "examples")
    printed = {}
    for line in "".join(blocks("sh")).replace("\\\n", "").splitlines():
        _, *arguments = shlex.split(line)
        result = run_command(*arguments, cwd=tmp_path)
        assert result.returncode == 0, result.stdout + result.stderr
        printed[arguments[0]] = result.stdout
    assert " passed, 0 failed" in printed["check_algorithm"]
    assert re.search(r"^Flooding +([\d.]+ \+/- 0.0 +){4}[\d.]+ *$", printed["collect_results"], re.MULTILINE)
    record = RunFolder(tmp_path / "means_run").records()[-1]
    assert record["omega_class"] + record["omega_means"] == pytest.approx(1)


def test_the_pareto_example_keeps_the_contract(capsys):
    assert check_algorithm.main(["ParetoMeans", "--plugins", str(EXAMPLES / "pareto_means.py")]) == 0
    assert "12 passed, 0 failed" in capsys.readouterr().out


def test_the_declared_hyperparameters_are_drawn_as_the_page_says(tmp_path):
    (tmp_path / "tuned.py").write_text(next(block for block in blocks("python") if "class Tuned" in block))
    load_plugins([tmp_path / "tuned.py"])
    defaults, drawn = default_hparams("Tuned", "PACS"), random_hparams("Tuned", "PACS", 1)
    assert (defaults["penalty_weight"], defaults["head_lr"]) == (1, defaults["lr"])
    assert 0.01 <= drawn["penalty_weight"] <= 100 and drawn["penalty_weight"] != 1
    assert type(drawn["anneal_iters"]) is int and drawn["temperature"] == 0.1
