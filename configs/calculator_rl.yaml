# Second stage: only the right product is rewarded, so the model learns to rely on its calculator.
# Run calculator_sft first, in the same working folder.
model:
  name: runs/calculator_sft
data:
  train: {task: products, rows: 2000, below: 1000, seed: 1}
  validation: 128
environment:
  tools: [calculator.py:calculate]
  max_turns: 2
rewards:
  - arithmetic
rollout:
  prompts_per_step: 4
  group_size: 8
  max_new_tokens: 80
train:
  steps: 12
  learning_rate: 1.0e-5
validation:
  temperature: 1.0
