"""Passes that change no result, and clear `exact` where a runtime cannot be trusted."""
