"""Triton's process, and the models that it is given."""
