"""The `loraplex` command: one file a subcommand, each importing heavy libraries only when run."""
