# SmolLM2-135M learns to write small Python functions that pass hidden tests in the sandbox.
# It needs no GPU and no data.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: {task: blank, rows: 1176}
  transform: functions.py:task
  validation: 96
  system_prompt: You write Python.
rewards:
  - {function: code, args: {seconds: 1}}
rollout:
  prompts_per_step: 4
  group_size: 8
  max_new_tokens: 28
train:
  steps: 36
  learning_rate: 1.0e-5
validation:
  temperature: 1.0
  samples: 2
