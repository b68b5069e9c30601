"""A bounded run of the chart under load and faults. `make soak` runs it; docs/testing.md says what it proves."""
