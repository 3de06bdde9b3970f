"""The graph, and the passes that make it static. All private."""

__all__: list[str] = []
