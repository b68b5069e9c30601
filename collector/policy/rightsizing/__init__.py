"""Right-sizing: usage goes into a `summary`, the `manager`'s estimators turn that into a target for the `spec`, and
`resize` decides what a pod's containers become.
"""
