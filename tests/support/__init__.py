"""Slow oracles, tiny models and real servers for the tests."""
