"""One activation family per file: its function, parameter names and initial values."""
