# SmolVLM-256M learns which of four drawn shapes lies below another. It needs no GPU and no data.
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
data:
  train: {task: blank, rows: 128}
  transform: pictures.py:task
  validation: 64
  processor_args: {do_image_splitting: false}  # one tile of 64 tokens, and not 17
rewards:
  - {function: regex, name: color, args: {pattern: '^\s*(?P<answer>\w+)'}}
rollout:
  prompts_per_step: 8
  group_size: 8
  max_new_tokens: 3
train:
  steps: 16
  learning_rate: 1.0e-5
