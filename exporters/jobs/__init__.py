"""One export: what its options come to for a model, and its captures."""
