# GRPO with adapters on the attention of gpt-oss-20b, on eight GPUs of 80 GB.
model:
  name: openai/gpt-oss-20b  # Its MXFP4 experts are unpacked as they load, to 39 GiB of bfloat16.
  lora: {rank: 32, alpha: 32}  # For the experts too, add targets: [all-linear, experts].
data:
  train: {hub: openai/gsm8k, config: main, split: train}
  validation: 256
  system_prompt: Give the final answer in \boxed{}.
  template_args: {reasoning_effort: medium}
  max_prompt_tokens: 512
rewards:
  - math
rollout:
  prompts_per_step: 128
  group_size: 8
  max_new_tokens: 4096
  max_staleness: 3
  slice_tokens: auto  # 1,024, so that no step waits for its longest completion
  tensor_parallel: 2  # One GPU would hold the weights, and little cache beside them.
train:
  steps: 200
  warmup_steps: 10
  learning_rate: 1.0e-5
validation:
  every_steps: 10
