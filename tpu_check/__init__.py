"""Preflight: check a training step with the real TPU compiler, without a TPU."""
