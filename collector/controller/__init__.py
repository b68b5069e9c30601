"""What needs the whole cluster. `feature.py` says how a feature plugs in."""
