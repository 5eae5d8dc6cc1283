"""Scorers that know only text."""
