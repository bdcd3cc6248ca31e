"""Compile a per-gene PyMC model once and fit it to many genes. Nothing here knows a particular model."""
