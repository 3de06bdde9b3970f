"""Lets paths join whose numbers, sizes or lists differ.

Before a join, a run puts stand-ins in the place of such objects. Each acts as its original did or refuses, on that
path alone, so the join itself is as any other. Which objects to replace is a guess, on which no result rests.
"""
