"""Read-only statistics and reports. The request path never imports this package."""
