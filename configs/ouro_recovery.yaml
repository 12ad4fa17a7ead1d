# The start-up and recovery profile of docs/ouro.md. scripts/acceptance.py picks its rows from a
# file; to train it directly, add data.train=FILE data.validation=FILE from `grpojax prepare`.
run:
  seed: 42
  deterministic: true
  keep_groups: all
model:
  name: ByteDance/Ouro-1.4B
  dtype: float32
  # The checkpoint's own loop count is 4.
data:
  train: {hub: openai/gsm8k, config: main, split: "train[:20]"}
  validation: 8
  max_prompt_tokens: 256
rewards:
  - gsm8k
rollout:
  engine: vllm
  prompts_per_step: 4
  group_size: 8
  max_new_tokens: 512
  temperature: 0.9
train:
  steps: 3
  learning_rate: 1.0e-6
  weight_decay: 0.1
  max_grad_norm: 0.1
