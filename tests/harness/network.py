"""Hosts in network namespaces, joined by two switches: one for sidecars, and one for UCX.

All of it lies in a user namespace of its own, so it needs no root and cannot reach the machine's
network.
"""

import itertools
import json
import os
import subprocess
import uuid
from pathlib import Path

#: By the third byte of their addresses. UCX has its own, as an RDMA fabric would be.
LINKS = {"front": 1, "fabric": 2}
#: For hosts with more links than those two.
MORE_LINKS = {"second": 3, "third": 4, "fourth": 5}
NETWORK = "10.77.0.0/16"
PORT = 7400
# A new connection must not get a silenced one's port. So each silence moves the hosts to the next
# range of ports, and its rules are dropped long before that range comes round again.
_TURNS, _PORTS_PER_TURN = 100, 500
_ENV = {**os.environ, "PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}


def _ip(link, host):
    return f"10.77.{(LINKS | MORE_LINKS)[link]}.{host + 1}"


def _mac(link, host):
    return f"02:00:00:00:{(LINKS | MORE_LINKS)[link]:02x}:{host + 1:02x}"


class _Namespace:
    """It lasts until `close`, or the end of this process."""

    def __init__(self, *unshare):
        # UCX finds its devices in /sys, which shows the namespace of whoever mounted it.
        hold = "mount -t sysfs none /sys && echo && exec cat"
        self._holder = subprocess.Popen(
            [*unshare, "--net", "--mount", "sh", "-c", hold],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=_ENV,
        )
        assert self._holder.stdout.readline(), (
            "cannot make a network namespace with its own /sys; allow unprivileged user namespaces"
        )
        self.pid = self._holder.pid
        #: Runs a command in it.
        self.prefix = ["nsenter", "--target", str(self.pid), "--preserve-credentials"]
        self.prefix += ["--user", "--net", "--mount"]

    def run(self, *lines):
        command = [*self.prefix, "sh", "-ec", "\n".join(lines)]
        run = subprocess.run(command, capture_output=True, text=True, env=_ENV)
        assert run.returncode == 0, (
            f"the test network needs iproute2, veth, bridge and tbf; {lines} said: {run.stderr}"
        )
        return run.stdout

    def close(self):
        self._holder.kill()
        self._holder.communicate()


class Host(_Namespace):
    def __init__(self, network, index):
        super().__init__(*network.prefix, "unshare")
        self._network, self._port = network, len(network.made)
        self.index, self.ip = index, _ip("front", index)
        self._barred_ports = itertools.cycle(range(2000, 7000, _PORTS_PER_TURN))
        #: For a sidecar on this host.
        self.flags = self.listening_on(["front"])
        inside = ["ip link set lo up"]
        for link in network.links:
            network.run(
                f"ip link add {link}{self._port} up master {link} type veth"
                f" peer name {link} address {_mac(link, index)} netns {self.pid}"
            )
            inside += [f"ip address add {_ip(link, index)}/24 dev {link}", f"ip link set {link} up"]
            if network.shape:
                inside.append(f"tc qdisc add dev {link} root {network.shape}")
            # With fixed neighbours, a partition is silence and not a quick "no route to host".
            inside += [
                f"ip neighbour replace {_ip(link, other)} lladdr {_mac(link, other)} dev {link}"
                for other in range(network.count)
            ]
        self.run(*inside)

    def address(self, link):
        return f"{_ip(link, self.index)}:{PORT}"

    def listening_on(self, links):
        """`flags`, for a sidecar that peers reach on each of these links, and UCX on its own."""
        return {
            "prefix": self.prefix,
            # UCX may use only an interface that the sidecar listens on.
            "listen": [self.address(link) for link in dict.fromkeys([*links, "fabric"])],
            "advertise": [self.address(link) for link in links],
            "peer_allow": NETWORK,
            "env": {"UCX_NET_DEVICES": "fabric"},
        }

    def be_another_machine(self, folder):
        """Otherwise shared memory reaches from one host to another."""
        boot_id = Path(folder, f"boot-id-{self.pid}")
        boot_id.write_text(f"{uuid.uuid4()}\n")
        self.run(f"mount --bind {boot_id} /proc/sys/kernel/random/boot_id")

    def port(self, link):
        """The namespace of the switches, and the name there of this host's port on one."""
        return self._network, f"{link}{self._port}"

    def shape(self, link, shape):
        """Gives one link another queueing discipline for what the host sends."""
        self.run(f"tc qdisc replace dev {link} root {shape}")

    def bar(self, host, link):
        """Makes new connections to a host's address on one link fail at once, until `unbar`."""
        # Present connections are told from new ones by their ports, and go on.
        first = next(self._barred_ports)
        last = first + _PORTS_PER_TURN - 1
        self.run(
            f"echo {first} {last} >/proc/sys/net/ipv4/ip_local_port_range",
            f"ip rule add to {_ip(link, host.index)} ipproto tcp sport {first}-{last} unreachable",
        )

    def unbar(self, host, link):
        self.run(f"ip rule del to {_ip(link, host.index)} unreachable")

    def cut(self, links=LINKS):
        """Unplugs the host at the switch. It sees no sign of that but lost packets."""
        self._network.run(*(f"ip link set {link}{self._port} nomaster" for link in links))

    def mend(self, links=LINKS):
        self._network.run(*(f"ip link set {link}{self._port} master {link}" for link in links))

    def sent(self, links=LINKS):
        """The bytes that the host has put on its links, headers included."""
        found = json.loads(self.run("ip -json -statistics link"))
        return sum(one["stats64"]["tx"]["bytes"] for one in found if one["ifname"] in links)

    def reset(self, links=LINKS):
        """Aborts the host's TCP connections on these links, with an RST. Returns how many.

        `ss` lists only those that it ended, and a kernel without INET_DIAG_DESTROY ends none.
        """
        commands = (f"ss -HtnK state established src {_ip(link, self.index)}" for link in links)
        return len(self.run(*commands).splitlines())

    def silence(self, links=LINKS):
        """Drops every packet of the host's present connections, in both directions.

        New connections work, as they do through a NAT that has forgotten the old. Returns how many.
        """
        self._network.silences += 1
        turn = self._network.silences % _TURNS
        hosts = {_ip(link, one.index): one for one in self._network.hosts for link in links}
        commands = (f"ss -Htn state established src {_ip(link, self.index)}" for link in links)
        pairs = [line.split()[2:4] for line in self.run(*commands).splitlines()]
        rules = {host: [] for host in self._network.hosts}
        for ends in pairs:
            for ours, theirs in (ends, ends[::-1]):
                (source, sport), (target, dport) = ours.split(":"), theirs.split(":")
                rule = f"to {target} ipproto tcp sport {sport} dport {dport} blackhole"
                rules[hosts[source]].append(f"rule add priority {1 + turn} {rule}")
        first = 10_000 + turn * _PORTS_PER_TURN
        last = first + _PORTS_PER_TURN - 1
        for host, lines in rules.items():
            host.run(
                f"echo {first} {last} >/proc/sys/net/ipv4/ip_local_port_range",
                f"ip rule flush priority {1 + (turn + _TURNS // 2) % _TURNS}",
                *("ip -batch - <<END", *set(lines), "END"),
            )
        return len(pairs)


class Network(_Namespace):
    """``shape`` is a queueing discipline for what each host sends, such as a `tbf`."""

    def __init__(self, count, shape=None, links=LINKS):
        super().__init__("unshare", "--map-root-user")
        self.count, self.shape, self.links = count, shape, links
        self.made, self.hosts, self.silences = [], [], 0
        self.run(*(f"ip link add {link} up type bridge" for link in links))
        for index in range(count):
            self.hosts.append(self._add(index))

    def _add(self, index):
        self.made.append(Host(self, index))
        return self.made[-1]

    def replace(self, host):
        """Unplugs a host for good, and gives its addresses to a new one."""
        host.cut()
        self.hosts[host.index] = self._add(host.index)
        return self.hosts[host.index]

    def close(self):
        for host in self.made:
            host.close()
        super().close()
