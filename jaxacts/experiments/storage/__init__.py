"""Output directories, locks, and versioned JSON files with their migrations."""
