"""An ad server that learns which ad gets clicked."""
