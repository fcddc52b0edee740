"""A virtual machine with two soft-RoCE devices and no NIC. It sees the host's files read-only."""

import lzma
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from harness import BINARY, ROOT

PARTS = ROOT / "target/rdma"
TOOLS = PARTS / "root/usr"
MODULES = (
    "virtio_pci 9pnet_virtio 9p overlay veth bridge sch_netem crc32_generic ib_uverbs rdma_rxe"
)

INIT = """#!/busybox sh
/busybox --install -s /bin
for module in {modules}; do insmod /$module.ko; done
mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=1048576 host /host
mount -t overlay -o ro,lowerdir=/host{tools}:/host/usr none /host/usr
mount -t overlay -o ro,lowerdir=/host{etc}:/host/etc none /host/etc
mount -t proc none /host/proc
mount -t sysfs none /host/sys
mount -t devtmpfs none /host/dev
mkdir /host/dev/shm
ulimit -l unlimited
chroot /host {command}
poweroff -f
"""

# Both ends of the link are in one namespace, as this kernel's soft-RoCE needs. Without these rules
# their packets would take the short cut through lo.
NETWORK = """
ip link set lo up
echo 1 >/proc/sys/net/ipv6/conf/default/disable_ipv6
ip link add switch up type bridge mcast_snooping 0
ip rule add pref 100 lookup local
ip rule del pref 0
for n in 0 1; do
  here=10.77.0.$((n + 1)) there=10.77.0.$((2 - n))
  ip link add wire$n address 02:00:00:00:00:0$n type veth peer name port$n
  ip link set port$n up master switch
  echo 1 >/proc/sys/net/ipv4/conf/wire$n/accept_local
  ip address add $here/24 dev wire$n
  ip link set wire$n up
  ip neighbour add $there lladdr 02:00:00:00:00:0$((1 - n)) dev wire$n
  ip route add $there dev wire$n src $here table 1$n
  ip rule add pref 1$n iif lo to $there lookup 1$n
  rdma link add rxe$n type rxe netdev wire$n
done
"""


def _copy_modules(folder):
    """Copies the modules with what they depend on, and returns their names in loading order."""
    modules = PARTS.glob("kernel/**/*.ko*")
    found = {path.name.split(".")[0].replace("-", "_"): path for path in modules}
    order = []

    def copy(name):
        # One that is not found is built into the kernel.
        if name in found and name not in order:
            code = found[name].read_bytes()
            code = lzma.decompress(code) if found[name].suffix == ".xz" else code
            for needed in re.search(rb"depends=([^\0]*)", code)[1].decode().split(","):
                copy(needed.replace("-", "_"))
            (folder / f"{name}.ko").write_bytes(code)
            order.append(name)

    for name in MODULES.split():
        copy(name)
    return order


def _make_initramfs(folder, arguments):
    for name in ("bin", "host"):
        (folder / name).mkdir(parents=True)
    shutil.copy(TOOLS / "bin/busybox", folder)
    command = [
        "/usr/bin/env",
        "PATH=/usr/sbin:/usr/bin",
        f"PYTHONPATH={ROOT / 'python'}:{ROOT / 'tests'}",
        f"TEST_KVFERRY_BINARY={BINARY}",
        "TMPDIR=/dev/shm",
        *("sh", "-ec", NETWORK + shlex.join([sys.executable, "-u", *map(str, arguments)])),
    ]
    init = INIT.format(
        modules=" ".join(_copy_modules(folder)),
        tools=shlex.quote(str(TOOLS)),
        etc=shlex.quote(str(PARTS / "root/etc")),
        command=shlex.join(command),
    )
    (folder / "init").write_text(init)
    (folder / "init").chmod(0o755)
    pack = "./busybox find . | ./busybox cpio -o -H newc >../initramfs"
    subprocess.run(pack, shell=True, cwd=folder, check=True, capture_output=True)
    return folder.parent / "initramfs"


def run(arguments: list, folder: Path, timeout: float) -> str:
    """Boots, runs Python with these arguments, and returns all that the console showed."""
    assert (PARTS / "unpacked").exists(), "the machine is missing; run scripts/setup --rdma"
    (kernel,) = PARTS.glob("kernel/boot/vmlinuz-*")
    command = [
        TOOLS / "bin/qemu-system-x86_64",
        *("-L", TOOLS / "share/qemu", "-L", TOOLS / "share/seabios"),
        *("-accel", "tcg", "-cpu", "max", "-m", "3G", "-smp", "4"),
        # The guest's clock counts instructions, so a busy host cannot make its timeouts fire.
        *("-icount", "shift=1"),
        *("-nodefaults", "-nic", "none", "-display", "none", "-no-reboot"),
        *("-serial", f"file:{folder / 'console'}"),
        *("-kernel", kernel, "-initrd", _make_initramfs(folder / "files", arguments)),
        *("-append", "console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests maxcpus=1"),
        "-virtfs",
        "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap",
    ]
    libraries = TOOLS / "lib/x86_64-linux-gnu"
    env = {**os.environ, "LD_LIBRARY_PATH": libraries, "QEMU_MODULE_DIR": libraries / "qemu"}
    try:
        subprocess.run(command, env=env, stdin=subprocess.DEVNULL, check=True, timeout=timeout)
        end = ""
    except subprocess.TimeoutExpired:
        end = f"\nthe machine was stopped after {timeout} s"
    return (folder / "console").read_text(errors="replace") + end
