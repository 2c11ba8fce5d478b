"""The folder that `tegula run` puts on PYTHONPATH."""
