"""Maps a static graph over a batch of any size."""
