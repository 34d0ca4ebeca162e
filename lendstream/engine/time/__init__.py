"""Event time: the merge that orders events, the watermark that it gives, and the timers that follow it."""
