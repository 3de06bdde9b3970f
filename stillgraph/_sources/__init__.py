"""What is exported or verified against, and the calls that it gets."""
