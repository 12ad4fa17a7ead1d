# Qwen3-8B learns LeetCode's problems from their hidden tests, on eight GPUs of 80 GB.
# Some rows import sortedcontainers, so install that too.
model:
  name: Qwen/Qwen3-8B
data:
  train: {hub: newfacade/LeetCodeDataset, split: train}
  validation: 128
  prompt_field: query  # `prompt` holds the imports and helpers that the tests use
  template_args: {enable_thinking: false}
  max_prompt_tokens: 1024
  overlong: drop
rewards:
  - {function: code, args: {seconds: 6}, timeout_seconds: 1800}
algorithm:
  name: dapo
rollout:
  prompts_per_step: 64
  group_size: 16
  max_new_tokens: 3584
  max_staleness: 3
  slice_tokens: auto
train:
  steps: 200
  minibatches: 2
  warmup_steps: 10
validation:
  every_steps: 10
checkpoint:
  keep_best: 1
