"""A reader's own images, from their files to shards."""
