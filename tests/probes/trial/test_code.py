"""The code to paste is run, and SB3 then trains on the episodes, noise and minibatch orders of a fork."""

import ast
import html
import re
from collections import OrderedDict, deque
from contextlib import closing
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch
import yaml
from gymnasium import spaces
from sb3_contrib import TRPO
from sb3_contrib.common.wrappers import TimeFeatureWrapper
from stable_baselines3 import A2C, PPO
from stable_baselines3.common import distributions
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

import varkit
from tests.probes.trial.common import TASK, saved
from varkit.cli import main
from varkit.core.seeding import named_rng
from varkit.probes.subject import Subject
from varkit.probes.trial.code import how_to_apply
from varkit.probes.trial.probe import forker_of, started, with_more_observations
from varkit.probes.trial.starts import Start
from varkit.simulators import make_simulator
from varkit.updates.streams import NOISE_STEPS

pytestmark = pytest.mark.filterwarnings("ignore")
PUBLISHED = Path(__file__).parents[4] / "shared" / "agents"
SEED, N_STEPS = 5, 16


class Numbered(gymnasium.Wrapper):
    """Its episodes have successive seeds, as a fork's do."""

    def __init__(self, make, first):
        super().__init__(make())
        self.next_seed = int(first)

    def reset(self, **_):
        self.next_seed += 1
        return self.env.reset(seed=self.next_seed - 1)


class AsTheFork(BaseCallback):
    """Hands SB3 the fork's minibatch orders, and stops it after the fork's steps."""

    def __init__(self, steps):
        super().__init__()
        self.steps, self.rng, self.orders = steps, named_rng(SEED, "minibatches"), deque()

    def _on_step(self):
        return self.num_timesteps <= self.steps

    def _on_rollout_end(self):
        model = self.model
        places = np.arange(model.n_envs * model.n_steps).reshape(model.n_envs, -1).T.ravel()
        count = model.n_critic_updates + 1 if isinstance(model, TRPO) else getattr(model, "n_epochs", 1)
        self.orders = deque(places[self.rng.permutation(len(places))] for _ in range(count))


def fork_and_code(agent, change, steps, **options):
    config = varkit.TrialConfig(threads=1, **options)
    with closing(Subject.open(agent, config)) as subject:
        runner = SimpleNamespace(subject=subject, pilot=subject.sample(2, named_rng(0, "pilot")))
        forker = started(forker_of(agent, config), runner, config)
        [fork] = forker.train(subject.simulator, [(change, SEED)], steps)
        return fork, how_to_apply(subject, forker, {**forker.given, **change}, steps).code


@pytest.fixture
def assert_trains_as_its_fork(monkeypatch):
    def check(agent, path, make, change, batches=3, prepare=id, **options):
        count = agent.learner.n_envs
        steps = batches * count * change.get("n_steps", N_STEPS)
        fork, code = fork_and_code(agent, change, steps, **options)
        firsts = named_rng(SEED, "episodes").integers(2**62, size=count)
        names = {"path": path, "env": DummyVecEnv([partial(Numbered, make, first) for first in firsts])}
        exec(code, names)
        prepare(names["model"])
        start = names["model"].policy.action_net.weight.detach().numpy().T.copy()

        callback = AsTheFork(steps)
        noise = iter(torch.tensor(agent.policy.family.noise(named_rng(SEED, "actions"), NOISE_STEPS, count)))
        for kind, sample in {
            "DiagGaussian": lambda d: d.distribution.mean + d.distribution.stddev * next(noise),
            "Categorical": lambda d: (d.distribution.logits + next(noise)).argmax(1),
        }.items():
            monkeypatch.setattr(getattr(distributions, f"{kind}Distribution"), "sample", sample)
        monkeypatch.setattr(np.random, "permutation", lambda _: callback.orders.popleft())
        monkeypatch.setattr(torch, "randn_like", torch.zeros_like)
        named = re.search(r"learn\((\d+)\)", code)
        model = names["model"].learn(int(named[1]) if named else steps, callback)

        # The last layer is laid out alike in both, and its move depends on all the rest.
        ours = fork.policy.layers[-1][0]
        theirs = model.policy.action_net.weight.detach().numpy().T
        if "rescale_actions" in change:
            ours = ours / np.subtract(*agent.action_bounds[::-1]) * 2
        assert np.linalg.norm(ours - theirs) < 3e-3 * np.linalg.norm(theirs - start)
        return code

    return check


def short(name):
    return partial(gymnasium.make, name, max_episode_steps=11)


def trained(folder, make, normalize=None, algorithm=PPO, planned=1, policy="MlpPolicy", frames=1, **options):
    """After two updates, of a run that was to be `planned` times as long."""
    env = make_vec_env(make, 3, seed=0)
    if frames > 1:
        env = VecFrameStack(env, frames)
    if normalize is not None:
        env = VecNormalize(env, **normalize)
    if algorithm is PPO:
        options = {"batch_size": 24, "n_epochs": 2} | options
    model = algorithm(policy, env, n_steps=N_STEPS, seed=0, policy_kwargs={"net_arch": [8]}, **options)
    model.learn(planned * 96, lambda *_: model.num_timesteps <= 96).save(folder / "model.zip")
    return model


NORMALIZERS = [
    {},
    {"gamma": 0.9, "clip_obs": 1.5, "clip_reward": 0.5, "epsilon": 0.01},
    {"norm_obs": False},
    {"norm_reward": False},
]


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("normalize", NORMALIZERS)
def test_the_normaliser_goes_on_as_in_the_fork(normalize, live, tmp_path, assert_trains_as_its_fork):
    make, path = short("Pendulum-v1"), tmp_path / "model.zip"
    model = trained(tmp_path, make, normalize, A2C)
    if not live:
        model.env.save(tmp_path / "vecnormalize.pkl")
    agent = varkit.load_agent(model if live else path, env=make)
    code = assert_trains_as_its_fork(agent, path, make, {"gamma": 0.8})
    assert ("VecNormalize.load" in code) is not live


@pytest.mark.parametrize(
    ("normalize", "change"),
    [
        (None, {"norm_obs": True, "max_grad_norm": 20.0}),
        (None, {"norm_obs": "absorbed", "norm_reward": True, "log_std": -1.0}),
        ({"norm_obs": False, "gamma": 0.9}, {"norm_obs": "absorbed"}),
        ({"norm_reward": False}, {"norm_reward": True, "rescale_actions": True}),
        ({"gamma": 0.9}, {"rescale_actions": True}),
    ],
)
def test_a_change_of_scale(normalize, change, tmp_path, assert_trains_as_its_fork):
    model = trained(tmp_path, narrow_hopper, normalize, learning_rate=0.003)
    if normalize:
        model.env.save(tmp_path / "vecnormalize.pkl")
    agent = varkit.load_agent(tmp_path / "model.zip", env=narrow_hopper)
    assert_trains_as_its_fork(agent, tmp_path / "model.zip", narrow_hopper, change)


def test_a_new_normaliser_knows_more_than_ten_short_episodes():
    """Pendulum starts at a uniform angle, whose sine and cosine have a mean of 0 and a variance of 1/2."""

    def make():
        return gymnasium.make("Pendulum-v1", max_episode_steps=2)

    agent = varkit.load_agent(PPO("MlpPolicy", make(), n_steps=64, seed=0), env=make)
    config = varkit.TrialConfig(threads=1)
    with closing(Subject.open(agent, config)) as subject:
        runner = SimpleNamespace(subject=subject, pilot=subject.sample(10, named_rng(0, "pilot")), steps=0)
        forker = started(forker_of(agent, config), runner, config)
        mean, var, samples = with_more_observations(forker, runner, 100_000, 0).start.observations
    assert samples == 20 + runner.steps == 3000
    assert np.abs(mean[:2]).max() < 4 * (1 / 2 / 1500) ** 0.5
    assert np.abs(var[:2] - 1 / 2).max() < 4 * (1 / 8 / 1500) ** 0.5


@pytest.mark.parametrize(("algorithm", "factor"), [(A2C, 1e-4), (TRPO, 1e4)])
def test_a_new_normaliser_of_extreme_rewards(algorithm, factor, tmp_path, assert_trains_as_its_fork):
    def make():
        return gymnasium.wrappers.TransformReward(short("Pendulum-v1")(), lambda x: factor * x)

    agent = varkit.load_agent(trained(tmp_path, make, algorithm=algorithm), env=make)
    assert_trains_as_its_fork(agent, tmp_path / "model.zip", make, {"norm_reward": True})


def test_trpos_critic_goes_on_learning_behind_a_new_normaliser_of_large_rewards(tmp_path):
    def make():
        return gymnasium.wrappers.TransformReward(short("Pendulum-v1")(), lambda x: 1e4 * x)

    agent = varkit.load_agent(
        trained(tmp_path, make, algorithm=TRPO, learning_rate=0.01, gamma=0.5), env=make
    )
    fork, _ = fork_and_code(agent, {"norm_reward": True}, 40 * 3 * N_STEPS)
    assert fork.log.medians[2] < 0.5  # The critic's error, over its targets' variance.


def test_more_epochs_cost_more_on_a_quick_task_than_on_a_slow_one():
    """SB3 takes 1.7 times as long on the first, which is over the limit of 1.5."""

    def cost(task):
        def make():
            return gymnasium.wrappers.RescaleAction(short(task)(), np.float32(0), np.float32(100))

        model = PPO("MlpPolicy", make_vec_env(make, 1), n_steps=64, batch_size=256, n_epochs=4)
        agent, config = varkit.load_agent(model, env=make), varkit.TrialConfig(threads=1, n_envs=16)
        with closing(Subject.open(agent, config)) as subject:
            runner = SimpleNamespace(subject=subject, pilot=subject.sample(2, named_rng(0, "pilot")))
            return started(forker_of(agent, config), runner, config).cost({"n_epochs": 12})

    assert cost("InvertedPendulum-v5") == pytest.approx(1.7, rel=0.1) and cost("Hopper-v5") < 1.5


@pytest.mark.parametrize("options", [{}, {"ortho_init": False, "log_std_init": -0.5}])
def test_a_fresh_start_is_the_librarys(options, tmp_path, assert_trains_as_its_fork, monkeypatch):
    make, path = short("Pendulum-v1"), tmp_path / "model.zip"
    env = VecNormalize(make_vec_env(make, 3, seed=0), norm_reward=False)
    model = A2C("MlpPolicy", env, LinearSchedule(0.01, 0, 1), N_STEPS, policy_kwargs=options, seed=0)
    model.learn(960, lambda *_: model.num_timesteps <= 96).save(path)
    env.save(tmp_path / "vecnormalize.pkl")
    agent, drawn, own = varkit.load_agent(path, env=make), [], Start.parameters
    monkeypatch.setattr(Start, "parameters", lambda *x: drawn.append(own(*x)) or drawn[-1])

    def with_the_forks_draw(model):
        """Each layer is drawn from the same distribution. SB3 then gets the very numbers."""
        policy, (actor, critic) = model.policy, np.split(drawn[0], [len(agent.policy.parameters)])
        ours = [*agent.policy.network.layers(actor), *agent.learner.critic.layers(critic)]
        nets = policy.mlp_extractor
        theirs = [*nets.policy_net[::2], policy.action_net, *nets.value_net[::2], policy.value_net]
        assert actor[-1] == policy.log_std.item()
        for (weight, bias), layer in zip(ours, theirs, strict=True):
            assert np.linalg.norm(weight) == pytest.approx(
                layer.weight.norm().item(), rel=0.25 if options else 1e-4
            )
            assert bias.any() == layer.bias.any()
            layer.weight.data[:], layer.bias.data[:] = torch.tensor(weight.T), torch.tensor(bias)

    assert_trains_as_its_fork(
        agent, path, make, {"norm_reward": True}, prepare=with_the_forks_draw, afresh=True
    )


def test_a_frozen_normaliser_stays_frozen(tmp_path, assert_trains_as_its_fork):
    make, path = short("Pendulum-v1"), tmp_path / "model.zip"
    env = trained(tmp_path, make, {}).env
    np.savez(tmp_path / "stats.npz", mean=env.obs_rms.mean, var=env.obs_rms.var, return_var=env.ret_rms.var)
    agent = varkit.load_agent(path, env=make, normalizer=tmp_path / "stats.npz")
    assert "training=False" in assert_trains_as_its_fork(agent, path, make, {"n_epochs": 3})


@pytest.mark.parametrize("normalize", [None, {}])
def test_a_frame_stack(normalize, tmp_path, assert_trains_as_its_fork):
    make = short("Pendulum-v1")
    agent = varkit.load_agent(trained(tmp_path, lambda: TimeFeatureWrapper(make()), normalize, frames=3))
    assert_trains_as_its_fork(agent, tmp_path / "model.zip", make, {"n_epochs": 3})


def narrow_hopper():
    """Most of a new policy's actions lie past these bounds, each of which is different."""
    bounds = np.array([[-0.5, -0.2, -1.0], [0.3, 0.9, 0.1]], np.float32)
    return gymnasium.wrappers.RescaleAction(short("Hopper-v5")(), *bounds)


@pytest.mark.parametrize(
    ("algorithm", "options"), [(PPO, {"learning_rate": 0.01}), (A2C, {}), (TRPO, {"cg_max_steps": 3})]
)
def test_capg(algorithm, options, tmp_path, assert_trains_as_its_fork):
    agent = varkit.load_agent(trained(tmp_path, narrow_hopper, None, algorithm, **options), env=narrow_hopper)
    code = assert_trains_as_its_fork(agent, tmp_path / "model.zip", narrow_hopper, {"estimator": "capg"})
    assert "estimator" not in code


@pytest.mark.parametrize("given", [False, True])
def test_an_estimator_that_sb3_cannot_use_never_reaches_load(given, tmp_path):
    agent = varkit.load_agent(saved(PPO, tmp_path), env=TASK)
    config = varkit.TrialConfig(settings="estimator=linear" if given else ())
    subject, forker = Subject.open(agent, config), forker_of(agent, config)
    paste = how_to_apply(subject, forker, {"estimator": "linear", "gamma": 0.5}, 128)
    assert paste[:2] == ({"gamma": 0.5}, "") and "needs varkit's trainer" in paste.caveat
    assert (how_to_apply(subject, forker, {}, 128).code == "") is given


@pytest.mark.parametrize("live", [False, True])
def test_a_frame_stack_outside_its_normaliser(live, tmp_path, assert_trains_as_its_fork):
    make, path = short("Pendulum-v1"), tmp_path / "model.zip"
    env = VecFrameStack(VecNormalize(make_vec_env(make, 3, seed=0), clip_obs=1.5), 3)
    model = PPO("MlpPolicy", env, n_steps=N_STEPS, batch_size=24, n_epochs=2, seed=0).learn(48)
    model.save(path)
    env.venv.save(tmp_path / "vecnormalize.pkl")
    agent = varkit.load_agent(model) if live else varkit.load_agent(path, env=make, frame_stack=3)
    assert_trains_as_its_fork(agent, path, make, {"n_epochs": 3})

    # The fork's mean has moved, and the frames before an episode's start must still be zeros.
    fork, _ = fork_and_code(agent, {}, 96)
    with closing(make_simulator(agent.spec)) as simulator:
        inputs = fork.policy.inputs(simulator.reset(np.arange(2)))
    assert np.abs(fork.policy.normalizer.mean - agent.policy.normalizer.mean).max() > 0.01
    assert not inputs[:, :6].any() and inputs[:, 6:].all()


def pendulum_as_dict():
    box = spaces.Box(-8, 8, (2,))
    space = spaces.Dict({"it's": box, "observation": box})
    split = lambda x: {"it's": x[:2], "observation": x[1:]}  # noqa: E731
    return gymnasium.wrappers.TransformObservation(short("Pendulum-v1")(), split, space)


def test_a_live_dict_with_some_entries_normalised(tmp_path, assert_trains_as_its_fork):
    model = trained(tmp_path, pendulum_as_dict, {"norm_obs_keys": ["it's"]}, policy="MultiInputPolicy")
    agent = varkit.load_agent(model, env=pendulum_as_dict)
    assert_trains_as_its_fork(agent, tmp_path / "model.zip", pendulum_as_dict, {"n_epochs": 3})


def test_a_zoo_folder_with_a_time_feature_saved_for_evaluation(tmp_path, assert_trains_as_its_fork):
    make = short("Pendulum-v1")
    model = trained(tmp_path, lambda: TimeFeatureWrapper(make()), {})
    path, settings = (tmp_path / "model.zip").rename(tmp_path / "Pendulum-v1.zip"), tmp_path / "Pendulum-v1"
    settings.mkdir()
    model.env.training = model.env.norm_reward = False
    model.env.save(settings / "vecnormalize.pkl")
    config = {"normalize": True, "env_wrapper": "sb3_contrib.common.wrappers.TimeFeatureWrapper"}
    args = {"env": "Pendulum-v1", "env_kwargs": {"max_episode_steps": 11}}
    for name, content in {"config": config, "args": args}.items():
        (settings / f"{name}.yml").write_text(yaml.dump(OrderedDict(content)))
    assert_trains_as_its_fork(varkit.load_agent(tmp_path), path, make, {"n_epochs": 3})


SCHEDULES = {
    "linear": LinearSchedule(0.01, 0, 1),
    "levels off": LinearSchedule(0.01, 0.001, 0.4),
    "the user's linear": lambda left: 0.01 * left,
    "curved": lambda left: 0.005 * (1 - np.cos(np.pi * left)),
}


@pytest.mark.parametrize("planned", [1, 4])
@pytest.mark.parametrize("name", SCHEDULES)
def test_a_schedule_is_that_of_the_fork(name, planned, tmp_path, assert_trains_as_its_fork):
    make, clip = short("CartPole-v1"), LinearSchedule(0.02, 0.001, 1)
    model = trained(tmp_path, make, planned=planned, learning_rate=SCHEDULES[name], clip_range=clip)
    agent = varkit.load_agent(model, env=make)
    assert_trains_as_its_fork(agent, tmp_path / "model.zip", make, {"n_epochs": 3})


@pytest.mark.parametrize("reset", [True, False])
@pytest.mark.parametrize("planned", [1, 4])
def test_no_call_of_learn_takes_a_schedule_below_zero(planned, reset, tmp_path):
    make = short("CartPole-v1")
    model = trained(tmp_path, make, planned=planned, learning_rate=lambda left: 0.01 * left)
    _, code = fork_and_code(varkit.load_agent(model, env=make), {"n_epochs": 1}, 100)
    exec(code, names := {"path": tmp_path / "model.zip", "env": make_vec_env(make, 3)})
    rates, model = [], names["model"]
    model.policy.optimizer.register_step_pre_hook(lambda x, *_: rates.append(x.param_groups[0]["lr"]))
    model.learn(100, reset_num_timesteps=reset)
    first = 0.01 if planned == 1 else 0.0075
    assert rates[0] == pytest.approx(first * (1 - 48 / 100), rel=0.02) and min(rates) == 0


def test_a_rate_that_the_forks_held_is_held(tmp_path, assert_trains_as_its_fork):
    make, path = short("CartPole-v1"), tmp_path / "model.zip"
    trained(tmp_path, make, planned=4, learning_rate=lambda left: 1e-2 if left > 0.9 else 1e-3)
    assert_trains_as_its_fork(varkit.load_agent(path, env=make), path, make, {"n_epochs": 3})


@pytest.mark.skipif(not PUBLISHED.is_dir(), reason="no shared/agents beside the repository")
@pytest.mark.parametrize(
    "name",
    [
        "a2c/HalfCheetah-v3",
        *(f"ppo/{x}" for x in ("Acrobot-v1", "Ant-v3", "CartPole-v1", "Hopper-v3", "LunarLander-v2")),
        *(f"trpo/{x}" for x in ("Ant-v3", "Hopper-v3", "Walker2d-v3")),
    ],
)
def test_a_published_agent(name, assert_trains_as_its_fork):
    folder = PUBLISHED / f"{name}_1"
    agent, [path] = varkit.load_agent(folder), folder.glob("*.zip")
    change = {"n_steps": 8}
    if name.startswith("trpo"):  # On so small a batch, more steps would only magnify rounding errors.
        change["cg_max_steps"] = 2
    assert_trains_as_its_fork(agent, path, partial(gymnasium.make, agent.env), change, batches=2)


def test_another_number_of_environments_is_refused(tmp_path):
    path = saved(PPO, tmp_path)
    _, code = fork_and_code(varkit.load_agent(path, env=TASK), {"n_epochs": 1}, 128, n_envs=2)
    with pytest.raises(AssertionError, match="n_envs=2 of varkit/Tabular-v0"):
        exec(code, {"path": path, "env": make_vec_env(TASK, 4)})


def test_the_page_the_terminal_and_python_have_one_code_in_which_text_stays_text(
    tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr("varkit.reports.page._image", lambda figure: {"width": 1, "data": ""})
    folder = tmp_path / "a'b\"\n`c=` <i>[red]"
    folder.mkdir()
    env = VecNormalize(make_vec_env(TASK, 4), norm_obs=False)
    model = A2C("MlpPolicy", env, 1e-6, n_steps=32, policy_kwargs={"net_arch": [8]}, seed=0).learn(128)
    model.save(path := folder / "model.zip")
    env.save(folder / "vecnormalize.pkl")
    flags = f"--env {TASK} --budget 160000 --threads 1 --out {tmp_path / 'page.html'}"
    assert main(["report", str(path), *flags.split()]) == 0

    code = varkit.load(tmp_path / "page-trial.nc").attrs["code"]
    [shown] = re.findall("<pre>([^<>]*)</pre>", (tmp_path / "page.html").read_text())
    assert html.unescape(shown) == code and f"\n{code}\n" in capsys.readouterr().out
    constants = [x.value for x in ast.walk(ast.parse(code)) if isinstance(x, ast.Constant)]
    assert str(folder / "vecnormalize.pkl") in constants
    exec(code, names := {"path": path, "env": make_vec_env(TASK, 4)})
    assert names["model"].learn(128).learning_rate > 1e-4
