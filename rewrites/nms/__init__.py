"""NMS in a fixed number of steps."""
