"""One module per command. Each imports its dependencies when it runs, so `--help` is fast."""
