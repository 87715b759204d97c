"""Settings, their checks, and finding devices."""
