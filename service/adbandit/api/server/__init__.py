"""The HTTP server: worker processes, connections and the protocol class."""
