"""Functions around an optimizer: its report, the export of weights, and trainers."""
