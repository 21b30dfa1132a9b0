"""A bucket in memory, which enforces create-only-if-absent as Cloud Storage does."""

import time

from launcher.bucket.base import Bucket
from launcher.host.bucket import Item


class MemoryBucket(Bucket):
    url = "gs://memory"

    def __init__(self, now=time.time, objects=None, before=lambda: None):
        """Stores given the same `objects` are one bucket. `before` runs ahead of every request, and may raise."""
        self.now, self.objects, self.before = now, {} if objects is None else objects, before

    def read(self, key):
        self.before()
        return self.objects.get(key, (None,))[0]

    def write(self, key, data):
        self.before()
        self.objects[key] = (data, self.now())

    def create(self, key, data):
        self.before()
        return self.objects.setdefault(key, (data, self.now()))[0] is data

    def delete(self, key):
        self.before()
        self.objects.pop(key, None)

    def items(self, prefix):
        self.before()
        return sorted(Item(key, len(data), at) for key, (data, at) in self.objects.items() if key.startswith(prefix))

    def folders(self, prefix):
        rests = (item.key[len(prefix) :] for item in self.items(prefix))
        return sorted({rest.split("/")[0] for rest in rests if "/" in rest})

    def copy(self, key, to):
        if (data := self.read(key)) is None:
            raise FileNotFoundError(key)
        self.write(to, data)

    def upload(self, key, source):
        self.write(key, source.read_bytes())

    def download(self, key, target, size=None):
        target.write_bytes(self.read(key))
