"""The advice benchmark's own arithmetic and bookkeeping."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from time import sleep

import numpy as np
import pytest
from scipy import stats

from benchmarks.advice.advisers import FORK_STEPS, REPORT, UNDONE
from benchmarks.advice.cases import CASES, Case
from benchmarks.advice.judge import Gain, Trainee
from benchmarks.advice.rivals import draw
from benchmarks.advice.table import score
from benchmarks.keeping import Job, finish
from benchmarks.peer import Setup


def test_workers_that_share_a_folder_do_each_job_once(tmp_path):
    done = []

    def work(index):
        done.append(index)
        sleep(0.01)
        return {"index": index}

    jobs = [Job(tmp_path / f"{i}.json", partial(work, i)) for i in range(8)]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(finish, [jobs] * 3))
    assert sorted(done) == list(range(8))
    assert results == [[{"index": i} for i in range(8)]] * 3


def test_a_gain_has_the_paired_t_interval():
    changed, unchanged = np.random.default_rng(0).normal(size=(2, 6))
    limits = stats.ttest_rel(changed, unchanged).confidence_interval()
    assert Gain.of(changed - unchanged)[1:] == pytest.approx(limits)


def test_the_score_takes_shares_only_of_resolved_fixes():
    faulty = [
        {UNDONE: Gain(10, 5, 15), REPORT: Gain(5, 1, 9)},
        {UNDONE: Gain(1, -1, 3), REPORT: Gain(2, -1, 5)},
        {UNDONE: Gain(10, 5, 15)},
    ]
    assert score(REPORT, faulty, [{REPORT: Gain(-3, -5, -1)}])[1:] == ["1 of 2", "1 of 3", "50% (1 of 2)"]


@pytest.mark.parametrize("case", CASES, ids=lambda x: x.name)
def test_the_random_search_can_change_the_fault_and_gives_every_draw_equal_steps(case):
    rng = np.random.default_rng(0)
    draws = [draw(case, FORK_STEPS, rng) for _ in range(100)]
    assert set(case.fault) <= set().union(*draws) <= set(case.settings)
    assert all(FORK_STEPS % ((case.settings | x)["n_steps"] * case.base.n_envs) == 0 for x in draws)


def test_the_judge_applies_a_change_and_shares_equal_arms(tmp_path):
    base = Setup("a2c", "CartPole-v1", 2, {"learning_rate": 0.05}, normalize=True)
    trainee = Trainee(Case("tiny", "first", base, {"learning_rate": 0.0}, 0, 10), tmp_path)
    trainee.agent.result()
    assert trainee.run({"learning_rate": 0.0}, 40, 1).path == trainee.run({}, 40, 1).path
    assert trainee.gain(trainee.case.fix, 10, 2) is None
    finish(job for changes in ({}, trainee.case.fix) for job in trainee.arm(changes, 10, 2))
    assert trainee.gain(trainee.case.fix, 10, 2).value != 0
    with pytest.raises(SystemExit, match="another definition"):
        Trainee(trainee.case._replace(faulty_steps=20), tmp_path).check()
