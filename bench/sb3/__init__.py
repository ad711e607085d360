"""`rbcore.sb3.ReplayBuffer` against the buffers of Stable-Baselines3, through the same calls."""
