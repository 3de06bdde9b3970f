"""A model of transformers, as its own `generate` drives it. Nothing here knows an architecture."""
