# What the shipped policy is trained with. docs/policy.md has the command.
device: CPU
workloads:
  - program: python -m bench.workloads.layers 2000 260
iterations: 240
learning_rate: 0.003
clip: 0.25
real_trials: 1500
pretrain: 0.3
