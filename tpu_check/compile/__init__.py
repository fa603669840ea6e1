"""The second opinion: the real TPU compiler, where it is installed."""
