"""The padding pass, and the passes that prepare for it."""
