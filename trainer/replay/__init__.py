"""Recording a step once and replaying it."""
