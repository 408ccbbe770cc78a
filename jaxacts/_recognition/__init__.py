"""Recognizes activation functions in traced programs by their values."""
