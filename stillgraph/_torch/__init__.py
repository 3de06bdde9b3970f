"""torch's private interfaces, and what depends on its kernels and settings."""
