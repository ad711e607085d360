"""`python -m bench.sac`: how long `sac` and Stable-Baselines3 take to a score on HalfCheetah."""
