"""The request path: `batcher` groups jobs, `selector` selects ads, and `planner` builds commits."""
