# As calculator_rl, but an agent on the `openai` package plays the episodes, over HTTP.
# Run calculator_sft first, in the same working folder.
model:
  name: runs/calculator_sft
data:
  train: {task: products, rows: 2000, below: 1000, seed: 1}
  validation: 128
  max_prompt_tokens: 256
environment:
  agent: calculator_agent.py:agent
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
