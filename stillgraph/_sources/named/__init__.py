"""Models by name, as in `hf:NAME`, with their library's own preparation of photos, text or audio."""
