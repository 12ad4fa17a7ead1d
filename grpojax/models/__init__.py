"""The Flax decoder, its adapters, its sharding, and Hugging Face's names for its tensors."""
