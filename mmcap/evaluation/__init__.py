"""Decoding a split and scoring it, for validation and for `evaluate` alike."""
