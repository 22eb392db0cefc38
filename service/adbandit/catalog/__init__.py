"""Creates, reads, updates and deletes placements and ads."""
