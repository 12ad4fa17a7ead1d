"""From prompts to the batch of a step.

The `Driver` plays episodes between the engine and an environment, and has each group scored. The
`Scheduler` above it decides which prompts are in flight, which groups make the next batch, and when
the engine gets new weights, by the rules in `quotas`. `launching` starts an engine where the plan
has placed it, and `frozen_models` loads a teacher or reward models.
"""
