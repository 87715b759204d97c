"""Splitting, dispatch, replicas and the update."""
