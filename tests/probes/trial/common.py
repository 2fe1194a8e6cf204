from stable_baselines3.common.env_util import make_vec_env

TASK = "varkit/Tabular-v0"


def saved(algorithm, folder, **options):
    """The path of a new, small agent with four streams of 32 steps."""
    options = {"n_steps": 32, "policy_kwargs": {"net_arch": [8]}, "seed": 0} | options
    algorithm("MlpPolicy", make_vec_env(TASK, 4), **options).save(folder / "model.zip")
    return folder / "model.zip"
