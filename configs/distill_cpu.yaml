# SmolLM2-135M learns the quickstart's sums from the quickstart's result, and not from a reward.
# Run `grpojax train quickstart` first, in the same working folder.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: {task: arithmetic, rows: 2500, below: 50}
  validation: 128
rewards:
  - arithmetic  # only logged
algorithm:
  name: distill
  teacher: runs/quickstart
rollout:
  prompts_per_step: 16
  group_size: 1
  max_new_tokens: 14
train:
  steps: 21
  learning_rate: 2.0e-5
validation:
  temperature: 1.0
  samples: 2
