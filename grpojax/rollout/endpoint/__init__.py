"""The HTTP endpoint through which agents reach the model: a server, and one file for each API."""
