"""Long-running companions of the workers: the dispatcher, the gateway and the recorder."""
