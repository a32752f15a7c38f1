"""Training a policy: its Gymnasium environment, PPO and evaluation. `search/policy.py` runs a trained one."""
