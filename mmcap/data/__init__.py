"""Readers, the prepared store, the batch plan and the input stream."""
