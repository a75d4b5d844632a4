import pytest

from domainbed import algorithms, catalog
from domainbed.algorithms.base import REGISTRY
from domainbed.contract.checks import CHECKS
from domainbed.contract.suite import run_suite

WITHOUT_A_PENALTY_WEIGHT = {"ERM", "ERMPlusPlus", "MTL", "ARM", "SelfReg"}

# By algorithm and hparams_seed: why it stays near chance.
DO_NOT_LEARN = {
    ("SANDMask", 0): "the mask is zero",
    ("IGA", 0): "the penalty swamps the loss",
    ("IGA", 1): "the penalty swamps the loss",
    ("IRM", 1): "the penalty swamps the loss",
    ("IB_IRM", 1): "the penalty swamps the loss",
}


@pytest.mark.parametrize("name", algorithms.ALGORITHMS)
def test_it_keeps_the_contract_with_default_and_drawn_hyperparameters(name):
    outcomes = list(run_suite([name]))
    assert len(outcomes) == 2 * len(CHECKS)
    for outcome in outcomes:
        excuse = DO_NOT_LEARN.get((name, outcome.hparams_seed)) if outcome.check == "learns" else None
        if outcome.check == "penalty" and name in WITHOUT_A_PENALTY_WEIGHT:
            assert outcome.verdict == "skip", outcome
        else:
            assert outcome.verdict == "pass" or (excuse and excuse in outcome.detail), outcome


def test_no_built_in_algorithm_is_left_out():
    bases = {"ParetoGuided"}
    defined = {
        name for name in vars(algorithms) if REGISTRY.built_in(name) and not name.startswith("Abstract")
    }
    assert defined - bases == set(catalog.ALGORITHMS)
