"""`compare`: each layer's error, and the reports of it."""
