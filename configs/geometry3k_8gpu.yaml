# GRPO on Geometry3K's diagrams with Qwen3.5-9B, its tower frozen, on eight GPUs of 80 GB.
model:
  name: Qwen/Qwen3.5-9B
  vision: true
data:
  train: {hub: hiyouga/geometry3k, split: train}
  validation: {hub: hiyouga/geometry3k, split: test}
  system_prompt: Think step by step, then give the final answer in \boxed{}.
  template_args: {enable_thinking: false}
  processor_args: {max_pixels: 1048576}  # at most 1,024 tokens an image
  max_prompt_tokens: 1536
rewards:
  - math
rollout:
  prompts_per_step: 128
  group_size: 8
  max_new_tokens: 4096
  max_staleness: 3
  slice_tokens: auto
train:
  steps: 200
  warmup_steps: 10
validation:
  every_steps: 10
