"""Dynamic graph to static graph: the padding pass, its operator rules, and NMS. All private."""

__all__: list[str] = []
