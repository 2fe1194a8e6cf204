"""Training on streams, as Stable-Baselines3, sb3-contrib and CleanRL do it, for many forks at once."""
