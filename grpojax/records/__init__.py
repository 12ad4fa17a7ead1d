"""The run folder: logs, checkpoints, the audit chain, status and the report."""
