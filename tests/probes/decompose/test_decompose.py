from dataclasses import replace

import numpy as np
import pytest
import torch

import varkit
from tests.common import ActionIsReward, assert_same_numbers, z_scores
from tests.exact import Case
from varkit.policies import MLPPolicy
from varkit.probes.decompose import branching, importance, schedule, shard
from varkit.probes.decompose.models import fit_models
from varkit.probes.decompose.probe import PROBE as DECOMPOSE
from varkit.probes.runner import run
from varkit.problems import cliff, lqg, tabular
from varkit.problems.finite import FiniteDynamics, FiniteProblem
from varkit.problems.simulation import ProblemSimulator
from varkit.stats.estimate import Estimate

LIMIT = 4.5
"""Standard errors. A result has several hundred cells, and its errors have 63 degrees of freedom."""
CASES = {
    "tabular": Case(tabular()),
    "tabular, bootstrapped": Case(tabular(), bootstrap=True),
    "more actions than are enumerated": Case(tabular(actions=10)),
    "undiscounted": Case(tabular(gamma=1.0)),
    "short rollouts": Case(tabular(gamma=0.6)),
    "lqg": Case(lqg(horizon=10, gamma=0.8)),
}


def worst(case, result, parts=False):
    return {name: z_scores(result[name], x).max() for name, x in case.truth(result, parts).items()}


@pytest.mark.parametrize("name", CASES)
def test_everything_matches_the_exact_values(name):
    result = CASES[name].decompose(budget=500_000, time_bins=3)
    errors = worst(CASES[name], result, parts=True)
    assert set(errors) == set(result.data_vars) - {"sums"}
    assert max(errors.values()) < LIMIT, errors
    total = result["total_variance"]
    assert (total.sel(stat="se") < 0.1 * total.sel(stat="estimate")).all()
    assert 0.95 * 500_000 < result.attrs["simulator_steps"] <= 500_000


@pytest.mark.parametrize("name", ["lqg", "more actions than are enumerated"])
def test_the_largest_layout_matches_the_exact_values(monkeypatch, name):
    largest = max(schedule.SAMPLED)
    monkeypatch.setitem(schedule.SAMPLED, largest, 0)
    result = CASES[name].decompose(budget=500_000)
    assert (result.attrs["actions"], result.attrs["streams"]) == largest
    assert max(worst(CASES[name], result).values()) < LIMIT


def test_the_layout_follows_the_steps_that_the_result_rests_on():
    case = CASES["lqg"]
    small, large = (case.decompose(budget=budget) for budget in (4_000, 200_000))
    more = run(DECOMPOSE, case.agent, varkit.DecomposeConfig(budget=10_000), fit=case.fit, extend=small)
    early = case.decompose(budget=50_000_000, precision=0.5, precision_terms=["trajectory"])
    config = varkit.DecomposeConfig(budget=30_000)
    extended = run(DECOMPOSE, case.agent, config, fit=case.fit, extend=large)
    assert [x.attrs["actions"] for x in (small, more, early, large, extended)] == [4, 6, 6, 8, 8]
    assert extended.attrs["simulator_steps"] <= 230_000
    assert max(worst(case, extended).values()) < LIMIT


def test_rare_costly_falls_match_the_exact_values():
    case = Case(cliff())
    assert max(worst(case, case.decompose()).values()) < LIMIT


def test_rare_falls_leave_the_trajectory_term_steady_at_a_small_budget():
    """Nothing foretells a fall. Branches alone seldom meet one early, and are then mostly far too low."""
    transitions, rewards = np.array([[[0.997, 0.003]] * 2]), np.array([[[1.0, -100.0], [1.1, -100.0]]])
    dynamics = FiniteDynamics(np.ones(1), transitions, rewards, reward_std=0.3)
    policy = MLPPolicy.from_layers([(np.zeros((1, 2)), np.zeros(2))])
    case = Case(FiniteProblem("sudden falls", 0.99, 100, policy, dynamics))
    truth = case.problem.terms(critic=case.agent.critic, gae_lambda=case.agent.gae_lambda).trajectory
    runs = [case.decompose(budget=40_000, time_bins=1, seed=seed)["variance"] for seed in range(20)]
    x = Estimate.of(np.array([x.sel(signal="gae", baseline="none", term="trajectory") for x in runs]))
    assert np.sqrt(np.mean((x.value / truth - 1) ** 2)) < 0.3
    assert ((x.low < truth) & (truth < x.high)).sum() >= 17
    assert x.positive.all()


def test_a_small_term_that_lies_in_rare_states_keeps_an_upper_limit_above_it():
    """In one step of 300 the walker is on a ledge, where one action falls. Elsewhere both are safe."""
    transitions = np.array([[[0.9967, 0.0033, 0.0]] * 2, [[1.0, 0.0, 0.0], [0.0, 0.0, 1.0]]])
    rewards = np.array([[[1.0] * 3, [1.1] * 3], [[1.0] * 3, [-20.0] * 3]])
    dynamics = FiniteDynamics(np.array([1.0, 0.0]), transitions, rewards, reward_std=5.0)
    policy = MLPPolicy.from_layers([(np.zeros((2, 2)), np.zeros(2))])
    case = Case(FiniteProblem("rare ledges", 0.99, 100, policy, dynamics))
    truth = case.problem.terms(critic=case.agent.critic, gae_lambda=case.agent.gae_lambda).state
    runs = [case.decompose(budget=40_000, time_bins=1, seed=seed)["variance"] for seed in range(20)]
    x = Estimate.of(np.array([x.sel(signal="gae", baseline="none", term="state") for x in runs]))
    assert ((x.low < truth) & (truth < x.high)).sum() >= 17


@pytest.mark.parametrize("name", ["tabular", "lqg"])
def test_a_simulator_that_cannot_keep_its_noise_matches_the_exact_values(monkeypatch, name):
    monkeypatch.setattr(ProblemSimulator, "keeps_noise", False)
    assert max(worst(CASES[name], CASES[name].decompose(budget=200_000)).values()) < LIMIT


def test_the_sizes_of_an_episodes_future_are_those_of_its_rollout(monkeypatch):
    found = {}

    def own_sizes(*arguments):
        found["own"] = importance.own_sizes(*arguments)
        return found["own"].copy()

    def branch(subject, models, origins, actions, taken, *arguments):
        signals, ratios = real(subject, models, origins, actions, taken, *arguments)
        at = origins.data.observations[origins.rows], origins.data.times[origins.rows]
        residuals = signals - np.array([b.predict(*at) for b in models.states])[:, None, :, None, None]
        each = importance.sizes(residuals, ratios, origins.depths)[:, np.arange(len(taken)), taken, 0]
        assert each == pytest.approx(found["own"][:, origins.rows], rel=1e-4, abs=1e-6)
        found["depth"] = origins.depths.max()
        return signals, ratios

    real = branching.branch
    monkeypatch.setattr(shard, "own_sizes", own_sizes)
    monkeypatch.setattr(branching, "branch", branch)
    Case(tabular(gamma=0.6), bootstrap=True).decompose(budget=10_000)
    assert found["depth"] > 1


def test_terms_that_do_not_add_up_get_no_limits(monkeypatch):
    """As if a restore lost something that doubles the rewards, and the restore check missed it."""

    def advance(*arguments):
        step = real(*arguments)
        return step._replace(rewards=2 * step.rewards)

    case, real = CASES["tabular"], branching.advance
    assert "unseen" not in case.decompose(budget=30_000).attrs
    monkeypatch.setattr(branching, "advance", advance)
    result = case.decompose(budget=30_000)
    assert result.attrs["notes"].startswith("The terms do not add up")
    assert np.isinf(result["variance"].sel(term="trajectory", stat="high")).all()


@pytest.mark.parametrize(
    ("module", "name", "wrong"),
    [
        (branching, "level_weights", lambda depths: 1.0 * (np.arange(depths.max() + 1)[:, None] == depths)),
        (shard, "draw_rows", lambda rates, rng: np.sort(rng.integers(len(rates), size=int(rates.sum())))),
        (shard, "sizes", lambda y, *rest: importance.sizes(y, *rest) * (np.arange(y.shape[-1]) == 0)),
    ],
)
def test_the_comparison_fails_on_a_wrong_formula(monkeypatch, module, name, wrong):
    monkeypatch.setattr(module, name, wrong)
    case = CASES["short rollouts"]
    assert worst(case, case.decompose(budget=500_000))["variance"] > LIMIT


def test_learned_baselines_match_their_exact_terms():
    problem, fitted = tabular(), []

    def fit(*arguments):
        fitted.append(fit_models(*arguments))
        return fitted[0]

    agent = varkit.Agent(problem.policy, "tabular", problem.name, gamma=problem.gamma)
    result = run(DECOMPOSE, agent, varkit.DecomposeConfig(budget=200_000), fit=fit)
    (models,) = fitted
    for signal, gae in enumerate([{}, {"critic": models.critic, "gae_lambda": 0.95}]):

        def phi(o, t, a, signal=signal):
            return (
                models.states[signal].predict(o, t)
                + models.actions[signal].control(problem.policy, o, t, a).values
            )

        exact = problem.terms(baseline=phi, **gae)
        measured = result["variance"].isel(signal=signal).sel(baseline="action")
        assert z_scores(measured, [exact.trajectory, exact.action, exact.state]).max() < LIMIT
        assert exact.action < problem.terms(baseline="ideal-state", **gae).action


def test_the_action_baseline_gets_no_credit_for_knowing_the_time():
    """The observation is 0, and the time left explains over 95% of the return's variance."""
    policy = MLPPolicy.from_layers([(np.zeros((1, 1)), np.full(1, 5.0))], log_std=np.zeros(1))
    result = varkit.decompose(policy, lambda: ActionIsReward(10), baseline="mlp", budget=50_000)
    assert result["removed"].sel(signal="return", baseline="action", against="state", stat="high") < 0.1


def test_a_torch_module_in_a_gymnasium_environment():
    problem = tabular()

    class Module(torch.nn.Linear):
        def forward(self, x):
            return torch.distributions.Categorical(logits=super().forward(x))

    module, (weight, bias) = Module(5, 3), problem.policy.layers[0]
    module.load_state_dict({"weight": torch.tensor(weight.T), "bias": torch.tensor(bias)})
    result = varkit.decompose(module, problem.make_env, gamma=problem.gamma, budget=40_000)
    exact = problem.terms(baseline="ideal-state")
    measured = result["variance"].sel(signal="return", baseline="ideal-state")
    assert z_scores(measured, [exact.trajectory, exact.action, exact.state]).max() < LIMIT
    assert (measured.sel(stat="low") > 0).all()


def test_the_seed_fixes_the_numbers_whatever_the_threads(finished_run):
    options = {"env": "varkit/RllabHopper-v0", "budget": 12_000, "gamma": 0.9}
    policy = varkit.MLPPolicy.from_layers([(np.zeros((20, 3)), np.zeros(3))], log_std=np.zeros(3))
    one, two, other = (
        varkit.decompose(policy, threads=n, seed=seed, **options) for n, seed in [(1, 0), (2, 0), (1, 1)]
    )
    assert_same_numbers(one, two)
    assert not one["variance"].equals(other["variance"])


def test_precision_stops_early_and_its_intervals_still_cover():
    case = CASES["tabular"]
    exact = case.problem.terms(baseline="ideal-state")
    truth, held = np.array([exact.trajectory, exact.action, exact.state]), []
    for seed in range(25):
        result = case.decompose(budget=300_000, precision=0.15, seed=seed, time_bins=1)
        assert result.attrs["precision_reached"]
        assert result.attrs["simulator_steps"] < 200_000
        estimate, se, low, high = result["variance"].sel(signal="return", baseline="ideal-state").values.T
        assert (se <= 0.15 * estimate).all()
        held.append((low < truth) & (truth < high))
    assert np.mean(held) >= 0.95 - 3 * np.sqrt(0.95 * 0.05 / 25)


def test_precision_out_of_reach_spends_the_budget_and_says_so():
    result = CASES["tabular"].decompose(budget=30_000, precision=0.001)
    assert not result.attrs["precision_reached"]
    assert 27_000 < result.attrs["simulator_steps"] <= 30_000


def test_an_extension_adds_new_steps_to_the_old():
    case = CASES["tabular"]
    first = case.decompose(budget=50_000)
    more = run(DECOMPOSE, case.agent, varkit.DecomposeConfig(budget=400_000), fit=case.fit, extend=first)
    assert more.attrs["simulator_steps"] > 430_000
    assert more.attrs["episodes"] > 8 * first.attrs["episodes"]
    assert max(worst(case, more).values()) < LIMIT
    assert (more["total_variance"].sel(stat="se") < 0.6 * first["total_variance"].sel(stat="se")).all()


def test_an_extension_must_measure_the_same_thing(finished_run, terms):
    with pytest.raises(varkit.UsageError, match=r"whose gamma is 0\.99"):
        varkit.decompose(finished_run, extend=terms, gamma=0.9)
    agent = varkit.load_agent(finished_run)
    with pytest.raises(varkit.UsageError, match="other episodes or baselines"):
        varkit.decompose(replace(agent, policy=agent.previous_policy), extend=terms)


def test_a_small_budget_names_one_that_works():
    with pytest.raises(varkit.UsageError, match="too small for an interval") as refusal:
        CASES["lqg"].decompose(budget=500)
    advised = int(str(refusal.value).split()[-1].replace(",", ""))
    assert CASES["lqg"].decompose(budget=advised).attrs["episodes"] >= 30


def test_a_folder_of_checkpoints_gives_the_terms_over_training(finished_run):
    result = varkit.decompose(finished_run / "checkpoints", budget=8000)
    assert result["variance"].dims == ("checkpoint", "signal", "baseline", "term", "stat")
    assert result["train_steps"].values.tolist() == [160, 720, 1136, 1552]


def test_a_large_policy_is_told_the_time_that_its_shards_take(monkeypatch, caplog):
    """On a clock that counts 10 ms for each step of a shard."""
    problem, clock, run_shard = tabular(), [0.0], shard.Sharding.__call__

    def slow(design, order):
        before, sums = design.subject.simulator.steps, run_shard(design, order)
        clock[0] += 0.01 * (design.subject.simulator.steps - before)
        return sums

    monkeypatch.setattr("varkit.stats.sketch.MOST_EXACT", 0)
    monkeypatch.setattr("varkit.probes.decompose.probe.perf_counter", lambda: clock[0])
    monkeypatch.setattr(shard.Sharding, "__call__", slow)
    with caplog.at_level("INFO", "varkit"):
        varkit.decompose(problem.policy, problem.name, budget=10_000, threads=1)
    [told] = [int(x.split()[-2]) for x in caplog.messages if x.startswith("expected time")]
    assert told == pytest.approx(clock[0], rel=0.1)
