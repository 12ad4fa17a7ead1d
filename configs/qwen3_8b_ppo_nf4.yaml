# PPO with a value head and LoRA over 4-bit weights, scored by a rule, on one GPU of 80 GB.
model:
  name: Qwen/Qwen3-8B
  quantize: nf4
  lora: {rank: 16, alpha: 32}
data:
  train: {hub: openai/gsm8k, config: main, split: train}
  validation: 100
  system_prompt: Think step by step, then give the final number after "####".
  template_args: {enable_thinking: false}
  max_prompt_tokens: 512
rewards:
  - gsm8k
algorithm:
  name: ppo
  kl_coef: 0.02
rollout:
  prompts_per_step: 32
  group_size: 1
  max_new_tokens: 512
train:
  epochs: 2
  learning_rate: 1.0e-5
validation:
  every_steps: 50
