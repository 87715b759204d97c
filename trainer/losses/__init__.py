"""Calling a loss function, and weighing what it returns so that a split batch equals a whole one."""
