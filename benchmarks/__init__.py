"""Speed and memory measurements; docs/performance.md has the commands and the figures."""
