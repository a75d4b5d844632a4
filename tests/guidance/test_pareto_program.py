import itertools

import numpy as np
import pytest

from domainbed.guidance.pareto import solve

EPSILON = 1e-3


def simplex(objectives, cuts):
    bars = np.array(list(itertools.combinations(range(cuts + objectives - 1), objectives - 1)))
    return (np.diff(bars, prepend=-1, append=cuts + objectives - 1) - 1) / cuts


GRIDS = {2: simplex(2, 4000), 3: simplex(3, 300), 4: simplex(4, 60)}


def problem(seed):
    random = np.random.default_rng(seed)
    gradients = random.normal(size=(2 + seed % 3, 5)) * random.uniform(0.3, 3, size=(2 + seed % 3, 1))
    return gradients @ gradients.T, gradients @ random.normal(size=5)


def guided_feasible(points, gram, a, slack=0.0):
    """The paper's constraints, written out one objective at a time."""
    feasible = np.ones(len(points), bool)
    for j, change in enumerate((points @ gram).T):
        if a[j] == a.max():
            feasible &= change >= -slack
        elif a[j] < 0:
            feasible &= change >= (a[j] if (a > 0).any() else 0) - slack
    return feasible


@pytest.mark.parametrize("seed", range(60))
def test_no_point_of_the_simplex_beats_the_solution(seed):
    gram, a = problem(seed)
    grid, solution = GRIDS[len(a)], solve(gram, a, 1.0, EPSILON)
    assert solution.weights.min() >= 0 and solution.weights.sum() == pytest.approx(1)
    best_guided = (grid[guided_feasible(grid, gram, a)] @ a).max(initial=-np.inf)
    if solution.guided:
        assert guided_feasible(solution.weights[None], gram, a, slack=1e-6)
        assert solution.weights @ a >= best_guided - 1e-6
    else:
        assert solution.fell_back and best_guided <= 1e-6

    descent = solve(gram, a, EPSILON, EPSILON)
    assert not descent.guided and not descent.fell_back
    changes = grid @ gram
    assert (gram @ descent.weights).mean() >= changes[changes.min(axis=1) >= 0].mean(axis=1).max(
        initial=0
    ) - 1e-6


@pytest.mark.parametrize("seed", range(60))
def test_the_direction_lowers_the_optd_loss_or_raises_no_objective(seed):
    gram, a = problem(seed)
    solution = solve(gram, a, 1.0, EPSILON)
    if solution.guided:
        assert solution.weights @ a > 0
    else:
        assert (gram @ solution.weights).min() >= -1e-6


def test_the_counterexample_to_the_papers_claim_falls_back_to_descent():
    gradients = np.array([[1.0, 0.0], [-1.0, 1.0]])
    solution = solve(gradients @ gradients.T, gradients @ [0.001, -0.1], 1.0, EPSILON)
    assert solution.fell_back
    # Cω = (ω₁ − ω₂, 2ω₂ − ω₁) ≥ 0, and their mean, ω₂/2, is largest at ω₁ = ω₂.
    assert solution.weights == pytest.approx([0.5, 0.5])


@pytest.mark.parametrize("scale", [1e-18, 1e18])
def test_a_common_scale_changes_nothing(scale):
    for seed in range(10):
        gram, a = problem(seed)
        assert solve(gram * scale, a * scale, 1.0, EPSILON).weights == pytest.approx(
            solve(gram, a, 1.0, EPSILON).weights
        )


@pytest.mark.parametrize(
    "gram, a, loss",
    [
        (np.zeros((2, 2)), [0, 0], 1.0),
        (np.eye(2), [np.nan, 1], 1.0),
        ([[np.inf, 0], [0, 1]], [1, 1], 1.0),
        (np.eye(2), [1, 1], np.nan),
    ],
)
def test_zero_or_non_finite_gradients_give_no_solution(gram, a, loss):
    assert solve(gram, a, loss, EPSILON) is None
