"""Connections to Redis: standalone, Sentinel, Cluster, or an embedded server."""
