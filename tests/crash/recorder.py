"""recorder.py IMAGE FOLDER LOG: shows IMAGE as FOLDER/disk, and logs every write and flush that reaches it.

A loop device over that file passes on each of its requests, for all partitions in one order.
"""

import os
import stat
import struct
import sys

RECORD = struct.Struct("<qI")  # offset, or -1 for a flush; size


def read_log(path, start=0):
    """Lists of (offset, data): the writes between one flush and the next."""
    epochs = [[]]
    with open(path, "rb") as log:
        log.seek(start)
        while head := log.read(RECORD.size):
            offset, size = RECORD.unpack(head)
            if offset >= 0:
                epochs[-1].append((offset, log.read(size)))
            elif epochs[-1]:
                epochs.append([])
    return [epoch for epoch in epochs if epoch]


def serve(image, folder, log_path):
    import fusepy

    disk = os.open(image, os.O_RDWR)
    log = os.open(log_path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)

    class Recording(fusepy.Operations):
        use_ns = True

        def init(self, path):
            print("ready", flush=True)

        def getattr(self, path, fh=None):
            if path == "/":
                return {"st_mode": stat.S_IFDIR | 0o700}
            return {"st_mode": stat.S_IFREG | 0o600, "st_nlink": 1, "st_size": os.fstat(disk).st_size}

        def read(self, path, size, offset, fh):
            return os.pread(disk, size, offset)

        def write(self, path, data, offset, fh):
            os.write(log, RECORD.pack(offset, len(data)) + data)
            return os.pwrite(disk, data, offset)

        def fsync(self, path, datasync, fh):
            os.write(log, RECORD.pack(-1, 0))

    fusepy.FUSE(Recording(), folder, foreground=True, nothreads=True, direct_io=True, big_writes=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
