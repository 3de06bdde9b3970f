"""The limits of a static graph, and their capacities."""
