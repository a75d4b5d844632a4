"""Reading what the trainer really writes, through the manual's own plugin."""

import json
import re

from domainbed.results import find_choice
from domainbed.runs.folder import RunFolder
from tests.support import REPOSITORY, run_command


def test_tables_choose_the_checkpoints_that_training_kept(tmp_path):
    plugin, run = tmp_path / "rules.py", tmp_path / "run"
    plugin.write_text(
        re.search(r"```python\n(.*?)```", (REPOSITORY / "docs/selection.md").read_text(), re.S)[1]
    )
    flags = ["--dataset", "SimulatedWearable", "--steps", 13, "--checkpoint_freq", 3, "--test_envs", 2]
    trained = run_command("train", *flags, "--output_dir", run, "--plugins", plugin)
    assert trained.returncode == 0, trained.stderr
    kept = RunFolder(run).selected()
    assert set(kept) == {"iid", "mixup", "adversarial", "mixup_adversarial", "extrapolated", "WorstSource"}

    for split in ("in", "all"):
        flags = ["--format", "json", "--test_split", split, "--selection", *kept, "--plugins", plugin]
        choices = json.loads(run_command("collect_results", "--input_dir", run, *flags).stdout)["choices"]
        assert len(choices) == len(kept)
        for choice in choices:
            checkpoint = kept[choice["selection"]]
            assert (choice["step"], choice["val_acc"]) == (checkpoint["step"], checkpoint["score"])
            counts = checkpoint["confusion"]["2"][split]
            correct = sum(count for true, predicted, count in counts if true == predicted)
            assert abs(choice["test_acc"] - correct / sum(count for *_, count in counts)) < 1e-6
    assert find_choice(run, "SimulatedWearable", "ERM", 2).step == kept["mixup_adversarial"]["step"]
