import torch
from stable_baselines3 import PPO

import varkit
from varkit.callback import ProbeCallback


def test_the_callback_measures_without_changing_the_training(tmp_path):
    def trained(callback):
        model = PPO("MlpPolicy", "CartPole-v1", n_steps=64, n_epochs=2, seed=0).learn(192, callback)
        return torch.nn.utils.parameters_to_vector(model.policy.parameters())

    assert torch.equal(trained(ProbeCallback(128, tmp_path / "terms.nc", budget=12_000)), trained(None))
    result = varkit.load(tmp_path / "terms.nc")
    assert result["train_steps"].values.tolist() == [0, 128, 192]
    assert result["variance"].sel(baseline="critic").notnull().all()
