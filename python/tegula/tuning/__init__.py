"""The autotuner: its search, its trials and their timing, and the files that keep its results."""
