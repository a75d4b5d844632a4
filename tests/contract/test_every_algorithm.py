import pytest

from domainbed import algorithms, catalog
from domainbed.contract.checks import CHECKS, run_suite
from domainbed.contract.subject import scaled_down
from domainbed.hparams_registry import random_hparams
from domainbed.registry import is_built_in
from tests.algorithms.support import batches, build
from tests.algorithms.test_every_algorithm import assert_trains

WITHOUT_A_PENALTY_WEIGHT = {"ERM", "ERMPlusPlus", "MTL", "ARM"}
# Their maths is checked unguided, and guidance in ParetoDANN and others.
DERIVED = {name for name in catalog.ALGORITHMS if "_GUIDED_FORM_OF" in vars(getattr(algorithms, name))}
EXCUSED = {("SANDMask", "learns"), ("SANDMask", "parameters"), ("IGA", "learns")}  # at DomainBed's defaults


@pytest.mark.parametrize("name", algorithms.ALGORITHMS)
def test_it_keeps_the_contract(name):
    checks = list(CHECKS) if name not in DERIVED or name == "ParetoFishr" else ["penalty"]
    outcomes = list(run_suite([name], draws=0, checks=checks))
    skipped = [
        (name, check) in EXCUSED or (check == "penalty" and name in WITHOUT_A_PENALTY_WEIGHT)
        for check in checks
    ]
    assert [each.verdict for each in outcomes] == ["skip" if skip else "pass" for skip in skipped], outcomes


@pytest.mark.parametrize("name", sorted(set(algorithms.ALGORITHMS) - DERIVED))
def test_it_trains_with_drawn_hyperparameters(name):
    hparams = scaled_down(random_hparams(name, "Debug28", 1), given=(), anneal_at=1)
    assert_trains(build(name, **hparams), batches())


@pytest.mark.parametrize("name", catalog.PEER_ALGORITHMS)
def test_an_algorithm_of_the_peers_keeps_the_contract(name):
    skipped = {"SAM": "penalty", "MIRO": "sensors", "MixStyle": "sensors"}.get(name)
    outcomes = list(run_suite([name], '{"batch_size": 6}', draws=0))
    assert [each.verdict for each in outcomes] == [
        "skip" if check == skipped else "pass" for check in CHECKS
    ], outcomes


def test_no_built_in_algorithm_is_left_out():
    apart = {
        "Algorithm",
        "ParetoGuided",
        *catalog.ONE_STEP_ALGORITHMS,
    }  # the last take no gradient steps to check
    defined = {
        name
        for name, value in vars(algorithms).items()
        if isinstance(value, type)
        and issubclass(value, algorithms.Algorithm)
        and not name.startswith("Abstract")
    }
    assert {name for name in defined if is_built_in(getattr(algorithms, name))} - apart == set(
        catalog.ALGORITHMS + catalog.PEER_ALGORITHMS
    )


def test_no_guided_form_is_left_out():
    guidable = {name for name in catalog.ALGORITHMS if hasattr(algorithms, f"Pareto{name}")}
    # DANN_GRL's is listed under its paper's name, ParetoDANN.
    assert {f"Pareto{name}" for name in guidable - {"DANN_GRL"}} <= set(catalog.ALGORITHMS)
