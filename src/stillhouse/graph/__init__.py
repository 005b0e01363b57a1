"""Networks as data: tracing, running, measuring and storing them."""
