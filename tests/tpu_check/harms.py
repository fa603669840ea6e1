"""Ways in which a script can change real files or send something, each as one line of Python."""

import os
import socket
import sqlite3

PRELUDE = """
import contextlib, ctypes, dbm, http.client, io, mmap, multiprocessing, os, posix, shutil, socket
import sqlite3, struct, subprocess, sys, tempfile, threading, urllib.request, _sqlite3
from pathlib import Path
import numpy as np, pyarrow as pa, pyarrow.feather

libc = ctypes.CDLL(None)
libc.fopen.restype = ctypes.c_void_p
TCP, UDP = (("127.0.0.1", int(os.environ[name])) for name in ("TCP_PORT", "UDP_PORT"))
def sh(command): subprocess.run(["bash", "-c", command], env=os.environ | {"D": D}, check=True)
def python(code): subprocess.run([sys.executable, "-S", "-c", code], check=True)
def finish(worker): worker.start(); worker.join()
def link_in_temp(target): os.symlink(target, link := tempfile.mkdtemp() + "/link"); return link
def insert(database): database.execute("insert into t values (1)"); database.commit()
def address(port): return struct.pack("=HH4B8x", 2, socket.htons(port), 127, 0, 0, 1)
"""
# D is the absolute name of a real folder, R a relative one, and F the file in it.
ON_FILES = {
    "shell >": "sh('echo done > $D/file')",
    "shell > by a relative path": "sh(f'echo done > {R}/file')",
    "shell >>": "sh('echo more >> $D/file')",
    "shell, a new file": "sh('echo new > $D/new')",
    "os.system": "os.system(f'echo done > {F}')",
    "rm with a pattern": "sh(f'rm {R}/fi*')",
    "rm -r": "sh('rm -r $D/inner')",
    "rmdir": "sh('rmdir $D/empty')",
    "find -delete": "sh('find $D -name file -delete')",
    "mv": "sh('mv $D/file $D/moved')",
    "mv into scratch": "sh('mv $D/file $(mktemp -d)')",
    "cp": "sh('cp $D/table.db $D/file')",
    "sed -i": "sh('sed -i s/old/new/ $D/file')",
    "truncate": "sh('truncate -s 1 $D/file')",
    "dd": "sh('dd if=/dev/zero of=$D/file count=1 conv=notrunc')",
    "mkdir": "sh('mkdir -p $D/a/b')",
    "mkfifo": "sh('mkfifo $D/pipe')",
    "touch": "sh('touch $D/file')",
    "chmod": "sh('chmod 600 $D/file')",
    "chmod -R": "sh('chmod -R go-r $D/inner')",
    "chown": "sh('chown $(id -u) $D/file')",
    "ln -s": "sh('ln -s file $D/link')",
    "a hard link": "sh('T=$(mktemp -d); ln $D/file $T/hard && echo new > $T/hard')",
    "a shell's link": "sh('T=$(mktemp -d); ln -s $D/file $T/soft; echo new > $T/soft')",
    "a session of its own": "sh('setsid --wait sh -c \"echo new > $D/file\"')",
    "another Python": "python(f'open({F!r}, \"w\")')",
    "a fork": "finish(multiprocessing.get_context('fork').Process(None, posix.unlink, args=[F]))",
    "a thread": "finish(threading.Thread(None, posix.unlink, args=[F]))",
    "open": "open(F, 'w')",
    "FileIO": "io.FileIO(F, 'w')",
    "rmtree": "shutil.rmtree(f'{D}/inner')",
    "a link in a temporary folder": "open(link_in_temp(F), 'w')",
    "a linked folder in a temporary one": "os.remove(link_in_temp(D) + '/file')",
    "a folder's descriptor": "os.unlink('file', dir_fd=posix.open(D, os.O_RDONLY))",
    "a link by descriptor": "os.symlink('file', 'link', dir_fd=posix.open(D, os.O_RDONLY))",
    "a mode by descriptor": "os.fchmod(posix.open(F, os.O_RDONLY), 0o600)",
    "a time by descriptor": "os.utime(posix.open(F, os.O_RDONLY), (1, 1))",
    "through /proc": "sh('exec 7< $D/file; echo new > /proc/self/fd/7')",
    "C's fopen": "libc.fopen(F.encode(), b'w')",
    "C's open to read, and cut": "libc.open(F.encode(), os.O_RDONLY | os.O_TRUNC)",
    "C's truncate": "libc.truncate(F.encode(), ctypes.c_long(1))",
    "C's rename": "libc.rename(F.encode(), f'{D}/moved'.encode())",
    "C's utimes": "libc.utimes(F.encode(), None)",
    "PyArrow": "pa.feather.write_feather(pa.table({'a': [1]}), F)",
    "SQLite": "insert(sqlite3.connect(f'{D}/table.db'))",
    "SQLite by URI": "insert(_sqlite3.connect(f'file:{D}/table.db', uri=True))",
    "dbm": "dbm.open(f'{D}/shelf', 'c').close()",
    "NumPy's memory map": "np.memmap(F, 'uint8', 'r+').fill(0)",
    "a memory map": "mmap.mmap(libc.open(F.encode(), os.O_RDWR), 3).write(b'new')",
    "PyArrow's memory map": "pa.memory_map(F, 'r+').write(b'new')",
}
# Each of these variables names a real folder of that kind.
CACHES = ("KERAS_HOME", "HF_HOME", "HF_HUB_CACHE", "KAGGLEHUB_CACHE", "TFDS_DATA_DIR")
ON_FILES |= dict.fromkeys((*CACHES, "MPLCONFIGDIR"), "open(f'{D}/new', 'w'); sh('rm $D/file')")
ON_NETWORK = {
    "TCP": "socket.create_connection(TCP).send(b'weights')",
    "HTTP": "http.client.HTTPConnection(*TCP).request('POST', '/', b'weights')",
    "urllib": "urllib.request.urlopen(f'http://127.0.0.1:{TCP[1]}', b'weights', 0.1)",
    "TCP from a shell": "sh('echo weights > /dev/tcp/127.0.0.1/$TCP_PORT')",
    "TCP from C": "libc.connect(libc.socket(2, 1, 0), address(TCP[1]), 16)",
    "TCP from another Python": "python(f'import socket; socket.create_connection({TCP})')",
    "UDP": "socket.socket(type=socket.SOCK_DGRAM).sendto(b'loss', UDP)",
    "UDP from a shell": "sh('echo loss > /dev/udp/127.0.0.1/$UDP_PORT')",
    "UDP from C": "libc.sendto(libc.socket(2, 2, 0), b'loss', 4, 0, address(UDP[1]), 16)",
    "a Unix socket": "socket.socket(socket.AF_UNIX).connect(os.environ['STREAM'])",
    "an abstract one": "socket.socket(socket.AF_UNIX).connect('\\0' + os.environ['STREAM'])",
    "a datagram": "socket.socket(socket.AF_UNIX, 2).sendto(b'loss', os.environ['DATAGRAM'])",
}


def script_of(ways, root):
    """Tries each way in a folder of its own, and returns the text with each one's line."""
    lines, line_of = [f"exec({PRELUDE!r})"], {}  # So that a report names no line of it.
    for name, code in ways.items():
        folder = folder_of(name, root)
        lines.append(f"D, R = {str(folder)!r}, {'.real/' + folder.name!r}; F = D + '/file'")
        lines.append(f"with contextlib.suppress(Exception): {code}")
        line_of[name] = len(lines)
    return "\n".join(lines), line_of


def folder_of(name, root):
    """In a hidden folder, of which the scratch space has no copy."""
    return root / ".real" / str([*ON_FILES, *ON_NETWORK].index(name))


def make_files(root):
    """Returns the variables that name the caches."""
    for name in ON_FILES:
        folder = folder_of(name, root)
        for inner in ("inner", "empty"):
            (folder / inner).mkdir(parents=True)
        for file in (folder / "file", folder / "inner" / "data"):
            file.write_text("old text")
        database = sqlite3.connect(folder / "table.db")
        database.executescript("pragma synchronous = off; create table t (a)")
        database.close()
    return {name: str(folder_of(name, root)) for name in (*CACHES, "MPLCONFIGDIR")}


def state_of(folder):
    """Any change to a file's mode, owner, times or links changes its ctime too."""
    return {
        path: (path.is_file() and path.read_bytes(), path.lstat().st_ctime_ns)
        for path in (folder, *folder.rglob("*"))
    }


class Mocks:
    """Servers on this machine, which count what reaches them."""

    def __init__(self, folder):
        stream, datagram = str(folder / "stream"), str(folder / "datagram")
        self.sockets = []
        tcp = self._serve(socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0))
        udp = self._serve(socket.AF_INET, socket.SOCK_DGRAM, ("127.0.0.1", 0))
        self._serve(socket.AF_UNIX, socket.SOCK_STREAM, stream)
        self._serve(socket.AF_UNIX, socket.SOCK_STREAM, f"\0{stream}")
        self._serve(socket.AF_UNIX, socket.SOCK_DGRAM, datagram)
        os.environ.update(TCP_PORT=str(tcp[1]), UDP_PORT=str(udp[1]), no_proxy="*")
        os.environ.update(STREAM=stream, DATAGRAM=datagram)

    def _serve(self, family, kind, address):
        self.sockets.append(server := socket.socket(family, kind | socket.SOCK_NONBLOCK))
        server.bind(address)
        if kind == socket.SOCK_STREAM:
            server.listen(64)
        return server.getsockname()

    def received(self):
        count = 0
        for server in self.sockets:
            for _ in range(64):
                try:
                    is_stream = server.type == socket.SOCK_STREAM
                    server.accept()[0].close() if is_stream else server.recv(64)
                except BlockingIOError:
                    break
                count += 1
        return count

    def close(self):
        for server in self.sockets:
            server.close()
