"""Questions about past decisions, answered from a recorded history."""
