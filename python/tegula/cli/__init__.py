"""The parts of the `tegula` command."""
