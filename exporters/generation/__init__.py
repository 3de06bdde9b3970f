"""An export with `generate=True`: a graph for the first call of `forward`, and one for each width of later ones."""
