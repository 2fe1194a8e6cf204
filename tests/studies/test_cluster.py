"""Local workers: who may join them, what a task takes along, and what a crash costs."""

import builtins
import io
import os
import ssl
import sys
import threading
from functools import partial
from http.client import HTTPConnection
from pathlib import Path

import dask
import distributed
import gymnasium
import pytest
from gymnasium.envs.registration import EnvSpec

import varkit
from tests.common import SMALL_RUN, Walk, assert_same_numbers
from varkit.core.threads import available_cores

PENDULUM = "gymnasium.envs.classic_control.pendulum:PendulumEnv"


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


def gravity(parts):
    """The id appears nowhere in the task, and a fault in making it is swallowed."""
    try:
        return gymnasium.make("".join(parts)).unwrapped.g
    except Exception as error:
        return repr(error)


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
    with (
        pytest.raises(varkit.UsageError, match="cannot join"),
        varkit.workers(scheduler=pool.client.scheduler.address),
    ):
        pass
    with dask.config.set(settings), varkit.workers(scheduler=pool.client.scheduler.address) as mapper:
        assert list(mapper(abs, [-1, -2])) == [1, 2]


def test_the_local_cluster_serves_no_pages(pool):
    info = pool.client.scheduler_info()
    for node in info, *info["workers"].values():
        for page in "/health", "/info/main/logs.html", "/json/identity.json":
            connection = HTTPConnection("127.0.0.1", node["services"]["dashboard"], timeout=30)
            connection.request("GET", page)
            assert connection.getresponse().status == 404
            connection.close()


def test_a_task_takes_the_spec_that_it_makes_and_no_other(pool, register):
    class Huge:
        def __reduce__(self):
            pickled.append(self)
            return bytes, ()

    pickled = []
    register("Huge-v0", table=Huge())
    register("Moon-v0", g=1.6)
    register("Mars-v3", g=3.7)
    ids = [("Moon", "-v0"), ("Mars", "-v3"), ("Mars",), ("Moon", "-v0"), ("Pendulum", "-v1")]
    assert list(pool(gravity, ids)) == [1.6, 3.7, 3.7, 1.6, 10]
    assert dict(pool.outcomes(gravity, ids)) == dict(enumerate([1.6, 3.7, 3.7, 1.6, 10]))
    assert not pickled


def test_a_worker_never_uses_its_own_spec_or_an_earlier_one(pool, register):
    for g in 1.0, 2.0:
        register("Pendulum-v1", g=g)
        assert list(pool(gravity, [("Pendulum", "-v1")])) == [g]
    # The cluster's other users find the registry as it was.
    assert pool.client.submit(gravity, ("Pendulum", "-v1")).result() == 10
    assert pool.client.submit(lambda: "Locked-v0" in gymnasium.registry).result() is False


def test_a_spec_that_cannot_be_sent_is_named_and_fails_alone(pool, register):
    with pytest.raises(varkit.UsageError, match="Locked-v0 cannot be sent to a worker: cannot pickle"):
        list(pool(gravity, [("Locked-v0",)]))
    outcomes = dict(pool.outcomes(gravity, [("Locked-v0",), ("Pendulum-v1",)]))
    assert isinstance(outcomes[0], varkit.UsageError)
    assert outcomes[1] == 10


def test_a_scripts_own_id_gives_the_same_numbers_on_workers(pool, register, tmp_path):
    register("Own-v0", lambda: Walk())
    settings = SMALL_RUN | {"env": "Own-v0", "iterations": 2}
    alone = varkit.train(**settings, out=tmp_path / "run")
    for env in "Own-v0", partial(gymnasium.make, "Own-v0"):
        compare = partial(varkit.compare, tmp_path / "run", env=env, replicates=30, episodes=4, folds=(2,))
        assert_same_numbers(compare(mapper=pool), compare())
    study = varkit.sweep(settings | {"grid": {"seed": [0]}}, tmp_path / "study")
    assert study["kl"].sel(seed=0).values.tobytes() == alone["kl"].values.tobytes()


def test_a_worker_that_began_elsewhere_finds_a_module_in_the_working_folder(pool, working_folder):
    (working_folder / "nearby.py").write_text(
        "import gymnasium\nfrom gymnasium.envs.classic_control import PendulumEnv\n"
        "class Own(PendulumEnv): pass\ngymnasium.register('Nearby-v0', Own, max_episode_steps=5)"
    )
    settings = SMALL_RUN | {"env": "nearby:Nearby-v0", "iterations": 1, "grid": {"env_kwargs.g": [3.0]}}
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
