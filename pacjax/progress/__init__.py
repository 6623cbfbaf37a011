"""The progress bar, and the clock of a time budget. The command needs that before JAX loads."""
