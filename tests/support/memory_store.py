class MemoryStore(dict):
    """A `Store` for tests of pure logic."""

    def get_many(self, keys):
        return [self.get(key) for key in keys]

    def put(self, key, value):
        self[key] = value

    def delete(self, key):
        self.pop(key, None)

    def scan(self, start, stop, limit):
        return sorted((key, value) for key, value in self.items() if start <= key < stop)[:limit]
