"""Whole training runs: `fit`, and the parts that it is made of."""
