"""The HTML report, and its figures and tables for a paper."""
