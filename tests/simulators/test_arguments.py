"""An environment's arguments, and the modules that ids name."""

import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.simulators.common import Still, draw, follow, gym_make
from tests.simulators.test_make import assert_same_episode
from varkit.core.errors import UsageError
from varkit.core.importing import WorkingFolder, import_named
from varkit.problems import tabular
from varkit.simulators import EnvSpec, make_simulator
from varkit.simulators.general.simulator import GeneralSimulator
from varkit.simulators.mujoco.batched import BatchedSimulator


@pytest.mark.parametrize(
    ("env", "arguments"),
    [
        ("Hopper-v5", {"ctrl_cost_weight": 1.0, "healthy_z_range": (1.24, np.inf)}),
        ("Pendulum-v1", {"g": 3, "max_episode_steps": 7}),
    ],
)
def test_a_simulator_follows_the_arguments(env, arguments):
    assert_same_episode(make_simulator(EnvSpec(env, arguments)), gym_make(env, **arguments))


def test_so_does_one_whose_first_steps_do_not_show_them():
    simulator = make_simulator(EnvSpec("Pendulum-v1", {"g": 10.0 + 1e-12}))
    assert isinstance(simulator, GeneralSimulator)


def test_gymnasiums_own_arguments_keep_the_batched_task_and_open_no_window():
    spec = EnvSpec("Hopper-v5", {"max_episode_steps": 1200, "render_mode": "human"})
    simulator = make_simulator(spec)
    assert isinstance(simulator, BatchedSimulator) and (simulator.horizon, spec().render_mode) == (1200, None)
    assert make_simulator(spec, horizon=7).horizon == 7
    assert make_simulator(EnvSpec("CartPole-v1", {"max_episode_steps": -1})).open_ended


def test_an_exact_problem_takes_its_arguments_and_stays_vectorised():
    arguments, episodes = {"states": 7, "horizon": 11, "seed": 3}, []
    for simulator in (
        make_simulator(EnvSpec("varkit/Tabular-v0", arguments)),
        tabular(**arguments).make_simulator(),
    ):
        assert (simulator.capacity, simulator.horizon, simulator.observation_size) == (16384, 11, 7)
        simulator.reset(np.arange(1))
        episodes.append(follow(simulator, 0, draw(simulator, 11)))
    assert_array_equal(*episodes)


class Queue(Still):
    def __init__(self, jobs=(), **others):
        super().__init__()
        self.jobs = jobs
        self.jobs.append(0)


def test_each_copy_has_its_own_lists_and_a_swallowed_misspelling_gets_a_note():
    spec = EnvSpec(factory=Queue, arguments={"jobs": [1]}, horizon=3)
    assert not make_simulator(spec).notes and spec().jobs == [1, 0] and spec.arguments == {"jobs": [1]}

    def lenient(size=3, **others):
        return Still()

    assert not make_simulator(EnvSpec(factory=lenient, arguments={"size": "auto"}, horizon=3)).notes
    (note,) = make_simulator(EnvSpec(factory=lenient, arguments={"szie": 4}, horizon=3)).notes
    assert "'szie', and may have ignored it. Did you mean 'size'?" in note


@pytest.mark.parametrize(
    ("env", "arguments", "message"),
    [
        ("Hopper-v5", {"ctrl_cost_wieght": 1}, "no argument 'ctrl_cost_wieght'.*mean 'ctrl_cost_weight'"),
        ("Pendulum-v1", {"G": 1}, "no argument 'G'.*did you mean 'g'"),
        ("Pendulum-v1", {"iterations": 1}, r"above \[env_kwargs\]"),
        ("varkit/RllabHopper-v0", {"ctrl_cost_weight": 1}, "no argument 'ctrl_cost_weight'"),
        ("varkit/Cliff-v0", {"fallcost": 1}, "did you mean 'fall_cost'"),
        ("varkit/Cliff-v0", {"horizon": 0}, "horizon must be a positive"),
        ("FrozenLake-v1", {"map_name": "9x9"}, "fails with map_name='9x9': KeyError"),
        ("FrozenLake-v1", {"is_slippery": "No"}, "the text 'No', where FrozenLake-v1 takes true or false"),
        ("Pendulum-v1", {"g": "3.7"}, "the text '3.7', where Pendulum-v1 takes a number"),
        ("Pendulum-v1", {"g": "heavy"}, "Pendulum-v1 fails with g='heavy': TypeError"),
        ("CartPole-v1", {"max_episode_steps": 0.5}, "max_episode_steps=` must be"),
        (Still, {"size": 1}, "Still takes no argument 'size'.*it takes none"),
        (Still, ["size"], "must map the names"),
    ],
)
def test_an_unfit_argument_is_named(env, arguments, message):
    with pytest.raises(UsageError, match=message):
        make_simulator(EnvSpec.of(env).with_arguments(arguments))


@pytest.mark.parametrize(
    ("env", "source", "message"),
    [
        ("absent:Own-v0", "", "cannot import 'absent'.*no such module in .*, and none is installed"),
        ("faulty.py:Own-v0", "", "name the module as Python does"),
        (
            "faulty:Own-v0",
            "import lacking",
            "ModuleNotFoundError: No module named 'lacking'.*faulty.py, line 1",
        ),
        ("faulty:Own-v0", "\n1 / 0", "cannot import 'faulty'.*ZeroDivisionError.*faulty.py, line 2"),
        ("faulty:Own-v0", "def", r"SyntaxError.*\(faulty.py, line 1\)"),
        ("faulty:Own-v0", "raise SystemExit(3)", "SystemExit: 3"),
        ("faulty:Own-v0", "", "faulty.py was imported, but gave Gymnasium no environment 'Own-v0'"),
        (
            "faulty:Own-v0",
            "import gymnasium; gymnasium.register('Own-v0', 'faulty:Own')",
            "cannot import 'faulty:Own': AttributeError",
        ),
    ],
)
def test_a_failed_import_gives_its_cause(env, source, message, working_folder):
    (working_folder / "faulty.py").write_text(source)
    with pytest.raises(UsageError, match=message) as refusal:
        make_simulator(env)
    assert "not registered" not in str(refusal.value)


def test_the_working_folder_is_searched_only_for_a_module_that_it_holds(working_folder):
    (package := working_folder / "tasks").mkdir()
    (package / "maze.py").write_text("import gymnasium; gymnasium.register('Own-v0', 'beside:Still')")
    (working_folder / "beside.py").write_text("from tests.simulators.common import Still")
    make_simulator("gymnasium.envs.classic_control:CartPole-v1")
    assert str(working_folder) not in sys.path
    assert make_simulator("tasks.maze:own-v0", horizon=3).name == "Own-v0"


def test_a_worker_does_not_take_another_folders_module(working_folder):
    for name in "ab":
        (working_folder / name).mkdir()
        (working_folder / name / "twin.py").write_text(f"NAME = {name!r}")
    with WorkingFolder(str(working_folder / "a"), on_path=False).searched():
        assert import_named("twin", "twin:Own-v0").NAME == "a"
    with (
        WorkingFolder(str(working_folder / "b"), False).searched(),
        pytest.raises(UsageError, match="Restart"),
    ):
        import_named("twin", "twin:Own-v0")
