"""What processes listen on, and libraries to preload into them."""

import re
import subprocess
from pathlib import Path

_RECORDER = r"""
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

int listen(int fd, int backlog) {
    struct sockaddr_storage address;
    socklen_t size = sizeof address;
    char host[NI_MAXHOST];
    getsockname(fd, (void*)&address, &size);
    if (address.ss_family != AF_UNIX) {
        getnameinfo((void*)&address, size, host, sizeof host, 0, 0, NI_NUMERICHOST);
        FILE* record = fopen(getenv("LISTENS"), "a");
        fprintf(record, "%d %s\n", getpid(), host);
        fclose(record);
    }
    return syscall(SYS_listen, fd, backlog);
}
"""


def preload(path, source):
    """Builds a library from C, and returns the variable that puts it into a process."""
    command = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", path]
    subprocess.run(command, input=source, text=True, check=True)
    return {"LD_PRELOAD": str(path)}


def listening(run):
    """Every TCP and UDP port, as ``HOST:PORT``, of the host on which ``run`` runs a command."""
    return sorted(re.sub(r"%[^:]+", "", line.split()[4]) for line in run("ss -Hlntu").splitlines())


def hosts_of(ports):
    return {port.rsplit(":", 1)[0].strip("[]") for port in ports}


class Recorder:
    """Notes each port that a process with ``env``, or a child of it, opens, however briefly."""

    def __init__(self, folder):
        self._record = Path(folder) / "listens"
        self._record.touch()
        self.env = preload(Path(folder) / "recorder.so", _RECORDER)
        self.env["LISTENS"] = str(self._record)

    def by_process(self):
        """The addresses on which each process has listened."""
        found = {}
        for pid, host in map(str.split, self._record.read_text().splitlines()):
            found.setdefault(int(pid), set()).add(host)
        return found

    def hosts(self):
        return set().union(*self.by_process().values())
