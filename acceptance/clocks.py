"""Hosts whose time of day is wrong. They need `cc`.

The shift is preloaded through the host's own /etc, so that supervisors and proxies have it too.
"""

import struct

SHIM = """#include <fcntl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>
static volatile long *shift = MAP_FAILED;
__attribute__((constructor)) static void find_shift(void) {
  int file = open("/etc/clock-shift", O_RDONLY | O_CLOEXEC);
  shift = mmap(0, sizeof(long), PROT_READ, MAP_SHARED, file, 0);
  close(file);
}
int clock_gettime(clockid_t id, struct timespec *t) {
  int failed = syscall(SYS_clock_gettime, id, t);
  if (!failed && id == CLOCK_REALTIME && shift != MAP_FAILED) t->tv_sec += *shift;
  return failed;
}"""


def host_with_clock(lab, name, seconds):
    """Every program on it reads a time of day that is `seconds` ahead."""
    host = lab.host(name)
    host.overlay("/etc")
    script = """cc -shared -fPIC -o shift.so -xc -; head -c 8 /dev/zero > /etc/clock-shift
        echo $PWD/shift.so > /etc/ld.so.preload"""
    host.run("sh", "-ec", script, input=SHIM)
    set_clock(host, seconds)
    return host


def set_clock(host, seconds):
    """Makes the clock of such a host jump, also for the programs that run."""
    with open(f"/proc/{host.init}/root/etc/clock-shift", "r+b") as file:
        file.write(struct.pack("l", seconds))


def client_with_clock(lab, server, seconds):
    return host_with_clock(lab, "client", seconds).agent(client=True, join=[server]).wait_ready()
