"""Copies of the model that follow it, and the traffic between their devices."""
