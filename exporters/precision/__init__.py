"""float16 and int8: makes the network approximate, and measures what that costs."""
