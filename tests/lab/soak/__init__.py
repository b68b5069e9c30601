"""A bounded run of the chart under load and faults. `make soak` runs it; docs/soak.md says what it proves."""
