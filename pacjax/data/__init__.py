"""Arrays, labels, frames, files and options, checked; and the split of the rows."""
