"""All that knows CPython: its frames, the control flow of its bytecode, and edits of code. Imports no torch."""
