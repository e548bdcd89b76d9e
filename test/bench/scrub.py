"""Reads a file past the page cache for two seconds. Prints the seconds that a count of such reads takes at that pace."""

import itertools
import mmap
import os
import random
import sys
import time

path, order, size, count = sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4])
fd = os.open(path, os.O_RDONLY | os.O_DIRECT)
buffer = mmap.mmap(-1, size)  # aligned, as a direct read needs
blocks = list(range(os.fstat(fd).st_size // size))
if order == "random":
    random.Random(7).shuffle(blocks)

started = time.monotonic()
for done, block in enumerate(itertools.cycle(blocks), 1):
    assert os.preadv(fd, [buffer], block * size) == size
    if (took := time.monotonic() - started) > 2:
        break
print(took * count / done)
