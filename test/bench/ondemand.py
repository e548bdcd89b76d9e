"""The readers that the on-demand benchmarks time on a node. Each prints its seconds, and then its answer."""

import os
import random
import sys
import time
import zlib

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
import pyarrow.fs
import pyarrow.parquet as pq

FILES, GROUPS, ROWS = 90, 24, 5_000


def drop(*roots):
    """Takes all files below the roots out of the kernel's cache."""
    for root in roots:
        paths = [os.path.join(top, name) for top, _, names in os.walk(root) for name in names]
        for path in [root] if os.path.isfile(root) else paths:
            fd = os.open(path, os.O_RDONLY)
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
            os.close(fd)


def sequential(path, times=1):
    for _ in range(int(times)):
        buffer, check = bytearray(1 << 20), 0
        with open(path, "rb", buffering=0) as file:
            while file.readinto(buffer):
                check = zlib.crc32(buffer[:64], check)
    return check


def scattered(path, count=10_000):
    fd, choose, check = os.open(path, os.O_RDONLY), random.Random(7), 0
    blocks = os.fstat(fd).st_size // 4096
    for _ in range(int(count)):
        check = zlib.crc32(os.pread(fd, 4096, choose.randrange(blocks) * 4096), check)
    os.close(fd)
    return check


def make_table(directory):
    """Writes events, with a file for each day and a row group for each hour."""
    os.makedirs(directory)
    for number in range(FILES):
        columns = {name: pc.random(GROUPS * ROWS, initializer=4 * number + i) for i, name in enumerate(["amount", "x", "y", "z"])}
        hours = pa.concat_arrays([pa.repeat(hour, ROWS) for hour in range(GROUPS)])
        pq.write_table(pa.table({"hour": hours, **columns}), f"{directory}/part-{number:02}.parquet", row_group_size=ROWS, use_dictionary=False)


def query(path, endpoint=None, access_key=None, secret_key=None):
    filesystem = endpoint and pyarrow.fs.S3FileSystem(endpoint_override=endpoint, access_key=access_key, secret_key=secret_key, region="us-east-1")
    found = ds.dataset(path, filesystem=filesystem).to_table(columns=["amount"], filter=(ds.field("hour") == 3) & (ds.field("amount") > 0.99))
    return found.num_rows, sum(sorted(found["amount"].to_pylist()))


started = time.monotonic()
answer = globals()[sys.argv[1]](*sys.argv[2:])
print(time.monotonic() - started, answer)
