"""The fault suite: a replay feeds real workers while they are killed, frozen and wiped."""
