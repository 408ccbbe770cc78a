"""Process setup, multi-host initialization and signal handling."""
