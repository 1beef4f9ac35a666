"""Arithmetic from shapes and a budget to a plan. No tensors and no I/O."""
