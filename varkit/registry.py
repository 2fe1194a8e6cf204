"""The Gymnasium ids that importing varkit adds."""

import gymnasium


def register() -> None:
    for task in ("Hopper", "Walker", "Cheetah"):
        entry_point = f"varkit.simulators.rllab:Rllab{task}"
        gymnasium.register(f"varkit/Rllab{task}-v0", entry_point, max_episode_steps=500)
    for problem in ("Tabular", "LQG", "Cliff"):
        gymnasium.register(f"varkit/{problem}-v0", f"varkit.problems:make_{problem.lower()}_env")
