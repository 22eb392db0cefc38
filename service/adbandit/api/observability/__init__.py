"""Worker metrics and structured logging."""
