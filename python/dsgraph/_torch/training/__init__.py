"""Calls of torch's that have a backward pass, or make one. docs/architecture.md gives the outline."""
