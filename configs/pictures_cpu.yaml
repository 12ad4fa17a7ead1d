# SmolVLM-256M learns to count some of the circles in drawn pictures. It needs no GPU and no data.
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
data:
  train: {task: blank, rows: 192}
  transform: pictures.py:task
  validation: 64
  processor_args: {do_image_splitting: false}  # one tile of 64 tokens, and not 17
rewards:
  - arithmetic
rollout:
  prompts_per_step: 8
  group_size: 8
  max_new_tokens: 4
train:
  steps: 32
  learning_rate: 1.0e-5
