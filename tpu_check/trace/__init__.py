"""Turns a model, or a step function, into a program. There is one module for each backend."""
