"""The drop-off model: after each of a journey's first actions, the chance that it is never submitted."""
