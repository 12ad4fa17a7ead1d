# SmolLM2-135M learns to add two numbers under 50. It needs no GPU and no data.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: {task: arithmetic, rows: 2500, below: 50}
  validation: 128
rewards:
  - arithmetic
rollout:
  prompts_per_step: 4
  group_size: 8
  max_new_tokens: 14
train:
  steps: 32
  learning_rate: 1.0e-5
validation:
  temperature: 1.0
  samples: 2
