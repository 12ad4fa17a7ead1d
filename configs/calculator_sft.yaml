# First stage: SmolLM2-135M is shown products, of which three in ten are done with a calculator.
# It needs no GPU and no data. calculator_rl goes on from it.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: {task: products, rows: 2000, below: 1000}
  validation: 32
  transform: calculator.py:demonstration
  chat_template: chatml_tools.jinja
environment:
  tools: [calculator.py:calculate]
algorithm:
  name: sft
rollout:
  prompts_per_step: 8
  max_new_tokens: 80
train:
  steps: 30
  learning_rate: 1.0e-4
  schedule: linear
