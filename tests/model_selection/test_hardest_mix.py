import pytest
import torch

from domainbed.datasets.environment import ArrayEnvironment
from domainbed.model_selection import MixupAdversarialSelectionMethod
from domainbed.results import find_choice, results_frame
from domainbed.training.scores import SourcePool, Sources
from domainbed.training.splits import Split
from tests.results.sweeps import record, write_run


class Threshold(torch.nn.Module):
    """Says class 1 above one half."""

    def __init__(self, confidence):
        super().__init__()
        self.confidence = confidence

    def predict(self, x):
        return self.confidence * torch.cat([0.5 - x, x - 0.5], dim=1)


def test_an_example_counts_only_if_it_survives_three_pushes():
    x = -(torch.arange(2000) % 2).float()[:, None]
    environment = ArrayEnvironment(x, torch.zeros(2000, dtype=torch.long))
    pool = SourcePool([Split(0, "out", environment, torch.arange(2000), x.device, False)], 256, True)
    sources = Sources(pool, pool, None, seed=0)
    timid, bold = (MixupAdversarialSelectionMethod.measure(Threshold(c), sources) for c in (0.1, 100))
    # An example at -1 is safe. One at 0 crosses if its partner is at -1 and u > 1/2: one push in four.
    assert timid == bold == {"hardest_mix_score": pytest.approx(1 / 2 + (3 / 4) ** 3 / 2, abs=0.035)}
    assert timid["hardest_mix_score"] == bold["hardest_mix_score"]


def test_while_any_run_lacks_the_score_all_compete_on_the_earlier_one(tmp_path, capsys):
    def add(algorithm, draw, **scores):
        write_run(
            tmp_path, [record(1, [(0.5, 0.5)] * 3, extra=scores, hparams_seed=draw, algorithm=algorithm)]
        )
        chosen = results_frame(tmp_path, selection="mixup_adversarial")
        return dict(zip(chosen.algorithm, chosen.val_acc))

    add("ERM", 0, hardest_mix_score=0.9, mixup_adv_score=0.1)
    assert add("ERM", 1, hardest_mix_score=0.8, mixup_adv_score=0.2) == {"ERM": 0.9}
    assert "hardest_mix_score" not in capsys.readouterr().err
    assert add("CORAL", 0, mixup_adv_score=0.3) == {"ERM": 0.2, "CORAL": 0.3}
    assert "hardest_mix_score is missing from 1 run," in capsys.readouterr().err
    assert add("ERM", 2, mixup_adv_score=0.4) == {"ERM": 0.4, "CORAL": 0.3}
    assert find_choice(tmp_path, "Debug28", "ERM", 0, selection="mixup_adversarial").hparams_seed == 2


def test_a_sweep_that_has_only_the_earlier_score_says_so(tmp_path, capsys):
    write_run(tmp_path, [record(1, [(0.5, 0.5)] * 3, extra={"mixup_adv_score": 0.3})])
    results_frame(tmp_path, selection="iid")
    assert "earlier score" not in capsys.readouterr().err
    assert results_frame(tmp_path, selection="mixup_adversarial").val_acc.tolist() == [0.3]
    assert "earlier score" in capsys.readouterr().err
