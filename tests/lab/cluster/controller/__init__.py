"""A package, so that its tests share one install of the chart, which is gone before the other tests run."""
