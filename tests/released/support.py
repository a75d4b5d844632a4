"""Comparing a resumed run with the release's."""

import json
import tarfile
from pathlib import Path

import pytest

RESUMING = "resuming after step 5"


def interrupted_algorithms(archive):
    with tarfile.open(archive) as opened:
        paths = map(Path, opened.getnames())
        return sorted(path.parent.name for path in paths if path.match("algorithms/*/resume.pt"))


def lines(folder):
    return (folder / "results.jsonl").read_text().splitlines()


def flags_of(folder):
    return json.loads((folder / "run.json").read_text())["args"]


def assert_carried_on(folder, before, finished):
    """The old lines hold step times, which a run that started again could not repeat."""
    assert (folder / "done").exists() and not (folder / "diverged").exists()
    assert lines(folder)[: len(before)] == before
    records, first = [json.loads(line) for line in lines(folder)], json.loads(before[0])
    assert [record["step"] for record in records] == [record["step"] for record in finished]
    for record, expected in zip(records, finished):
        assert record["hparams"].items() >= first["hparams"].items()
        assert "hardest_mix_score" not in record  # its kept checkpoint was chosen by another score
        for key, value in expected.items():
            # Another processor rounds differently, which can flip an example or move it across a split.
            close = {"abs": 0.07} if key.endswith(("_acc", "_score")) else {"rel": 0.01, "abs": 0.001}
            assert record[key] == pytest.approx(value, **close), (key, record["step"])
