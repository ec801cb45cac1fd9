"""The commands as functions: each takes its config and returns its result."""
