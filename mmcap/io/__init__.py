"""Files, URLs, limits, errors and the console."""
