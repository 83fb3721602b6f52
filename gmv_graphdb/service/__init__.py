"""The HTTP server behind `gmv serve`."""
