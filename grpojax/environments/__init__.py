"""What answers the model between its turns, and how messages become token ids.

An `Environment` replies to each of the model's turns, or ends the episode. Training on single turns
is the case in which it ends at once. Sampled ids are kept as they were sampled: the `Tokenizer`
encodes only prompts and replies, which the `Template` renders.
"""
