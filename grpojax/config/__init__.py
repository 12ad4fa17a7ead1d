"""The config: its keys, the algorithms' presets, and loading it with overrides.

`sections`, `algorithm` and `environment` have every key with its type, default and meaning, and the
manual's page is made from them. `Config` in `schema` puts the sections together, and refuses the
combinations in `rules`.
"""
