"""The runtime behind `gmv.share`."""
