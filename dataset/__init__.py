"""Sources, order, collation and prefetch."""
