"""The public functions: they check what users pass, and hand it on."""
