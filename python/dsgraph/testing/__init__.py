"""Checks for your own test suite."""

from dsgraph.testing._check import assert_replay_matches

__all__ = ["assert_replay_matches"]
