"""`cgpulse cleanup`: switches things off across a fleet, and undoes what they wrote."""
