# GSM8K on a CPU, at a size for trying things out. This model rarely solves a problem, so a small
# reward for brevity keeps the groups mixed. Without the datasets extra, add data.train=FILE.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: {hub: openai/gsm8k, config: main, split: train}
  validation: 32
  max_prompt_tokens: 512
rewards:
  - gsm8k
  - {function: length, weight: 0.1}
rollout:
  prompts_per_step: 4
  group_size: 8
  max_new_tokens: 192
train:
  steps: 20
  learning_rate: 3.0e-6
