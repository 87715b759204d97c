"""Engines turn a batch into gradient sums, one file for each strategy."""
