"""Makes what a call leaves in the model an output, and an input of the next call.

The state is found by widening. Whenever a run leaves something that the plan does not describe, the plan grows to
hold it, and the capture starts again. So the last capture has begun in every state in which any of its paths ends.
"""
