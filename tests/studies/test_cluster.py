"""Local workers: who may join them, what a task takes along, and what a crash costs."""

import builtins
import gc
import importlib
import io
import os
import random
import signal
import ssl
import subprocess
import sys
import threading
import time
from functools import partial
from http.client import HTTPConnection
from pathlib import Path

import dask
import distributed
import gymnasium
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec

import varkit
from tests.common import SMALL_RUN, UNIT_GAUSSIAN, Walk, assert_same_numbers
from varkit.core.threads import available_cores

PENDULUM = "gymnasium.envs.classic_control.pendulum:PendulumEnv"
PUSH = varkit.MLPPolicy.from_layers([(np.zeros((3, 1)), np.zeros(1))], log_std=np.zeros(1))
SMALL_COMPARE = {"replicates": 30, "episodes": 2, "folds": (), "gae_lambdas": ()}


@pytest.fixture(scope="module")
def pool():
    """One worker, so that every task waits behind the others. Dask gives a task up at its first death."""
    with dask.config.set({"distributed.scheduler.allowed-failures": 0}), varkit.workers(1) as pool:
        yield pool


@pytest.fixture
def register(monkeypatch):
    """As a user's script does, beside a registration that cannot be pickled."""

    def register(env_id, entry_point=PENDULUM, **kwargs):
        spec = EnvSpec(env_id, entry_point, max_episode_steps=5, kwargs=kwargs)
        monkeypatch.setitem(gymnasium.registry, env_id, spec)

    register("Locked-v0", lock=threading.Lock())
    return register


def test_only_this_program_can_join_the_local_cluster(pool):
    scheduler = pool.client.scheduler.address
    nannies = [worker["nanny"] for worker in pool.client.scheduler_info()["workers"].values()]
    addresses = [scheduler, *pool.client.nthreads(), *nannies]
    assert [address.rpartition(":")[0] for address in addresses] == ["tls://127.0.0.1"] * 3

    async def identity(address, context):
        async with distributed.rpc(address, connection_args={"ssl_context": context}, timeout=30) as peer:
            return await peer.identity()

    # All three accept the cluster's certificate, so it is the cluster that refuses two of them.
    member = pool.client.security.get_connection_args("client")["ssl_context"]
    anonymous = ssl.create_default_context(cadata=pool.client.security.tls_ca_file)
    anonymous.check_hostname = False
    stranger = distributed.Security.temporary().get_connection_args("client")["ssl_context"]
    stranger.load_verify_locations(cadata=pool.client.security.tls_ca_file)
    for address in addresses:
        assert pool.client.sync(identity, address, member)["id"]
        for context in anonymous, stranger:
            with pytest.raises(OSError):
                pool.client.sync(identity, address, context)
    with pytest.raises(OSError):
        distributed.Client(scheduler.replace("tls", "tcp"), timeout=0.3, set_as_default=False)
    gc.collect()  # Dask deadlocks if that client is collected while another starts.


@pytest.mark.skipif(os.name != "posix", reason="reads POSIX permissions")
def test_the_workers_files_are_private_and_hold_no_key(pool):
    (folder,) = pool.client.run(lambda dask_worker: dask_worker.local_directory).values()
    scratch = Path(folder).parent.parent
    assert (scratch.stat().st_mode & 0o777, scratch.stat().st_uid) == (0o700, os.getuid())
    assert not any(b"PRIVATE KEY" in path.read_bytes() for path in scratch.rglob("*") if path.is_file())


def test_this_program_can_give_its_own_cluster_as_a_scheduler(pool):
    with varkit.workers(scheduler=pool.client.scheduler.address) as mapper:
        assert list(mapper(abs, [-1, -2])) == [1, 2]


def test_a_users_tls_scheduler_is_joined_with_dasks_settings(pool, tmp_path, monkeypatch):
    monkeypatch.setattr("varkit.studies.cluster._CREDENTIALS", {})
    security, settings = pool.client.security, {}
    for key, text in (
        ("ca-file", security.tls_ca_file),
        ("client.cert", security.tls_client_cert),
        ("client.key", security.tls_client_key),
    ):
        (tmp_path / key).write_text(text)
        settings[f"distributed.comm.tls.{key}"] = str(tmp_path / key)
    threads = set(threading.enumerate())
    with (
        pytest.raises(varkit.UsageError, match="cannot join"),
        varkit.workers(scheduler=pool.client.scheduler.address),
    ):
        pass
    assert "IO loop" not in [thread.name for thread in set(threading.enumerate()) - threads]
    with dask.config.set(settings), varkit.workers(scheduler=pool.client.scheduler.address) as mapper:
        assert list(mapper(abs, [-1, -2])) == [1, 2]


def test_a_worker_leaves_the_global_generator_to_its_task(pool):
    def stays(seconds):
        before = random.getstate()
        time.sleep(seconds)
        return random.getstate() == before

    assert list(pool(stays, [1.2])) == [True]  # Two heartbeats.


def test_the_local_cluster_serves_no_pages(pool):
    info = pool.client.scheduler_info()
    for node in info, *info["workers"].values():
        for page in "/health", "/info/main/logs.html", "/json/identity.json":
            connection = HTTPConnection("127.0.0.1", node["services"]["dashboard"], timeout=30)
            connection.request("GET", page)
            assert connection.getresponse().status == 404
            connection.close()


def test_a_worker_never_uses_its_own_registration_or_an_earlier_one(pool, register):
    returns = set()
    for g in 1.0, 2.0:
        register("Pendulum-v1", g=g)
        compare = partial(varkit.compare, PUSH, "Pendulum-v1", **SMALL_COMPARE)
        assert_same_numbers(result := compare(mapper=pool), compare())
        returns.add(result["episode_return"][0].item())
    assert len(returns) == 2


def test_a_registration_that_cannot_be_sent_is_refused(pool, register):
    register("Locked-v0", lambda lock: Walk(), lock=threading.Lock().acquire)
    with pytest.raises(varkit.UsageError, match="cannot be sent to a worker: cannot pickle"):
        varkit.compare(UNIT_GAUSSIAN, "Locked-v0", mapper=pool, **SMALL_COMPARE)


LOTTERY = """
import gymnasium
from tests.common import Walk
PRIZE = 1.0
class Lottery(Walk):
    made = 0
    def __init__(self):
        super().__init__()
        Lottery.made += 1
    def step(self, action):
        observation, reward, *rest = super().step(action)
        if action[0] < -9:
            reward += PRIZE
        return observation, reward, *rest
gymnasium.register("Lottery-v0", Lottery, max_episode_steps=3)
"""


def test_a_task_that_would_differ_on_the_workers_is_refused(pool, working_folder, monkeypatch):
    """No episode shows the prize, and the count of copies differs without being a setting."""
    (file := working_folder / "lottery.py").write_text(LOTTERY)
    compare = partial(varkit.compare, UNIT_GAUSSIAN, "lottery:Lottery-v0", **SMALL_COMPARE)
    study = SMALL_RUN | {"env": "lottery:Lottery-v0", "grid": {"seed": [0]}}
    sweep = partial(varkit.sweep, study, "study", scheduler=pool.client.scheduler.address)
    assert_same_numbers(compare(mapper=pool), compare())
    with monkeypatch.context() as patch:
        patch.setattr("lottery.PRIZE", 2.0)
        for work in partial(compare, mapper=pool), sweep:
            with pytest.raises(varkit.UsageError, match=r"same task: lottery\.PRIZE differs there"):
                work()
    with monkeypatch.context() as patch:
        patch.setattr("lottery.Lottery.reset", lambda self, **_: (np.ones(1, np.float32), {}))
        with pytest.raises(varkit.UsageError, match="a seed gives other episodes there"):
            compare(mapper=pool)
    file.write_text(LOTTERY.replace("< -9", "< -8.0"))
    del gymnasium.registry["Lottery-v0"]
    importlib.reload(sys.modules["lottery"])
    with pytest.raises(varkit.UsageError, match=r"lottery\.py was edited after it was imported"):
        compare(mapper=pool)


def test_an_environment_that_raises_on_a_worker_is_named(pool):
    parent = os.getpid()

    class Homesick(Walk):
        def step(self, action):
            if os.getpid() != parent:
                raise OSError("no licence")
            return super().step(action)

    with pytest.raises(varkit.RunError, match="Homesick failed at step 0 of an episode: OSError: no licence"):
        varkit.compare(UNIT_GAUSSIAN, Homesick, horizon=3, mapper=pool, **SMALL_COMPARE)


SCRIPT = """
import os, pickle, sys, dask, gymnasium, varkit
class Mine: pass
print("top", flush=True)
def state():
    scratch = dask.config.get("temporary-directory")
    return dict(os.environ), dict(gymnasium.registry), sys.modules["__main__"], scratch
before = state()
with varkit.workers(1) as pool:
    assert list(pool(abs, [-1])) == [1] and state() == before
    pickle.dumps(Mine())
    os.environ["SET_INSIDE"] = "1"
assert os.environ["SET_INSIDE"]
"""


def test_the_users_program_is_untouched(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "top\n", "")


SLOW = """
import multiprocessing, pathlib, time, gymnasium
from tests.common import Walk
class Slow(Walk):
    def step(self, action):
        if multiprocessing.parent_process():
            pathlib.Path("stepping").touch()
            time.sleep(60)
        return super().step(action)
gymnasium.register("Slow-v0", Slow, max_episode_steps=3)
"""


@pytest.mark.skipif(os.name != "posix", reason="signals a process group, as a terminal does")
def test_ctrl_c_with_automatic_workers_gives_one_line(working_folder):
    (working_folder / "slow.py").write_text(SLOW)
    varkit.train(**SMALL_RUN | {"env": "slow:Slow-v0", "iterations": 1}, out="run")
    words = "trial run --env slow:Slow-v0 --try max_kl=0.1 --budget 1e6 --threads 2"
    root = {"PYTHONPATH": str(Path(__file__).parents[2])}
    with subprocess.Popen(
        [sys.executable, "-m", "varkit", *words.split()],
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        # A shell's background job inherits SIGINT as ignored.
        preexec_fn=partial(signal.signal, signal.SIGINT, signal.SIG_DFL),
        env=os.environ | root,
    ) as command:
        while not Path("stepping").exists():
            assert command.poll() is None
            time.sleep(0.05)
        os.killpg(command.pid, signal.SIGINT)
        said = command.communicate(timeout=50)[1].splitlines()  # It ends once no worker holds the pipe.
    assert command.returncode == 130
    assert said[1:] == ["varkit: interrupted. The same command resumes the work."]


def test_a_scripts_own_id_gives_the_same_numbers_on_workers(pool, register, tmp_path):
    register("Own-v0", lambda: Walk())
    settings = SMALL_RUN | {"env": "Own-v0", "iterations": 2, "batch_steps": 40}
    alone = varkit.train(**settings, out=tmp_path / "run")
    keys = settings | {"grid": {"seed": [0]}}
    study = varkit.sweep(keys, tmp_path / "study", scheduler=pool.client.scheduler.address)
    assert study["kl"].sel(seed=0).values.tobytes() == alone["kl"].values.tobytes()
    for env in "Own-v0", partial(gymnasium.make, "Own-v0"):
        compare = partial(varkit.compare, tmp_path / "run", env=env, **SMALL_COMPARE | {"folds": (2,)})
        assert_same_numbers(compare(mapper=pool), compare())


def test_a_worker_that_began_elsewhere_finds_a_module_in_the_working_folder(pool, working_folder):
    (working_folder / "nearby.py").write_text(
        "import gymnasium\nfrom gymnasium.envs.classic_control import PendulumEnv\n"
        "class Own(PendulumEnv): pass\ngymnasium.register('Nearby-v0', Own, max_episode_steps=5)"
    )
    settings = SMALL_RUN | {"env": "nearby:Nearby-v0", "iterations": 1, "batch_steps": 40}
    settings["grid"] = {"env_kwargs.g": [3.0]}
    study = varkit.sweep(settings, "study", scheduler=pool.client.scheduler.address)
    assert study["status"].item() == "complete" and "nearby" not in sys.modules
    run = working_folder / "study/runs" / study["run"].item()
    for env in "nearby:Nearby-v0", None:
        compare = partial(varkit.compare, run, env, replicates=30, episodes=2, folds=(), gae_lambdas=())
        assert_same_numbers(compare(mapper=pool), compare())


def test_a_task_that_kills_its_worker_fails_alone(pool):
    def run(item):
        return os._exit(1) if item == "crash" else sys.exit(3) if item == "exit" else item

    outcomes = list(pool.outcomes(run, ["a", "crash", "b", "exit", "c"]))
    found = dict(outcomes)
    assert len(outcomes) == 5
    assert [found[index] for index in (0, 2, 4)] == ["a", "b", "c"]
    assert all(isinstance(found[index], varkit.RunError) for index in (1, 3))
    assert "worker died" in str(found[1])
    assert "sys.exit(3)" in str(found[3])


@pytest.mark.skipif(sys.platform != "linux", reason="cgroups are Linux's")
@pytest.mark.parametrize(("limit", "cores"), [("250000 100000", 3), ("50000 100000", 1), ("max 100000", 48)])
def test_a_containers_quota_limits_the_cores(monkeypatch, limit, cores):
    file, exists, real_open = "/sys/fs/cgroup/cpu.max", os.path.exists, open
    with monkeypatch.context() as patch:
        patch.setattr(os, "cpu_count", lambda: 64)
        patch.setattr(os, "sched_getaffinity", lambda _: set(range(48)))
        patch.setattr(os.path, "exists", lambda path: path == file or exists(path))
        patch.setattr(
            builtins,
            "open",
            lambda path, *a, **k: io.StringIO(limit) if path == file else real_open(path, *a, **k),
        )
        assert available_cores() == cores
