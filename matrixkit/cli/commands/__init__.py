"""What each command does. `cli.parser` has their options, and imports only the one that is run."""
