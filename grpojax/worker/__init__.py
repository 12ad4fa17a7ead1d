"""The rollout process. It needs only NumPy and its engine, so a bare vLLM environment runs it."""
