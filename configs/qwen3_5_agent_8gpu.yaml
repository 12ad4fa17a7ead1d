# GRPO on GSM8K, played by an agent on the `openai` package: Qwen3.5-9B in full, on eight GPUs of
# 80 GB. It has been checked, but has not been run.
model:
  name: Qwen/Qwen3.5-9B
data:
  train: {hub: openai/gsm8k, config: main, split: train}
  validation: 256
  template_args: {enable_thinking: false}
  max_prompt_tokens: 1024
environment:
  agent: calculator_agent.py:agent
  args: {system: 'Use the calculator for all arithmetic. Give the final number after "####".'}
  max_turns: 16
rewards:
  - gsm8k
rollout:
  prompts_per_step: 128
  group_size: 8
  max_new_tokens: 4096
  max_staleness: 3
  slice_tokens: auto  # 1,024, so that no step waits for its longest episode
train:
  steps: 200
  warmup_steps: 10
validation:
  every_steps: 10
