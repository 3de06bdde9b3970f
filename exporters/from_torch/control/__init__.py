"""How the model's Python reaches the capture: entries, rewritten functions, loops, and restarts."""
