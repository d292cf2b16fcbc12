"""`explain`: what a wrapper has captured, what it has declined, and where its time and memory go."""

from dsgraph._explain.report import Report, explain

__all__ = ["Report", "explain"]
