"""Searches that know only a step function."""
