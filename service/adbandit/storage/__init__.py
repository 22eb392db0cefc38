"""The only package that talks to Redis. `keys` lists the keys and `lua` holds the scripts."""
