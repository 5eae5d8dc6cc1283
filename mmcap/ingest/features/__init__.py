"""Feature files: opening them, finding each image in them, and streaming it into the store."""
