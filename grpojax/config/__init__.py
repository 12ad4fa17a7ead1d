"""The typed schema, the algorithm presets, and loading with overrides."""
