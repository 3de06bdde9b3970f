"""One export: its options, what they come to for a model, and its captures."""
