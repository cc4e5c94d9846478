"""One file for each subcommand, with `run(arguments) -> exit code`. Imported only when it runs."""
