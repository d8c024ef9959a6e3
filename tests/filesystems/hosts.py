"""A file server and its clients on one machine. Each host has namespaces of its own.

The hosts reach only each other. All mounts, links and daemons end with a host's process 1.
"""

import os
import subprocess
import sys
from pathlib import Path

import psutil

import harness

SERVER = "10.213.0.1"
ADDRESSES = {"server": SERVER, "a": "10.213.0.2", "b": "10.213.0.3"}
PATH = os.pathsep.join([os.path.dirname(sys.executable), "/usr/sbin", "/usr/bin", "/sbin", "/bin"])
PROGRAMS = {"sshfs": ["sshd", "sshfs"], "glusterfs": ["glusterd", "glusterfs"]}

_BOOT = """
set -e
hostname "$1"
mount --bind "$2" /etc/hosts
for folder in /run /var/lib/glusterd /var/log/glusterfs; do
    if [ -d $folder ]; then mount -t tmpfs none $folder; fi
done
mkdir /run/sshd /run/gluster
ip link set lo up
echo booted
while true; do sleep 600 & wait; done
"""


class Host:
    """One machine, whose own disk is the folder ``home``."""

    def __init__(self, name, root):
        self.name, self.home = name, root / name
        spaces = ["--net", "--uts", "--mount", "--pid", "--mount-proc", "--kill-child"]
        command = ["unshare", *spaces, "bash", "-c", _BOOT, "boot", name, root / "hosts"]
        self._unshare = harness.Process(command, self.home, {"PATH": PATH})
        self._unshare.wait_for("^booted")
        (self.init,) = psutil.Process(self._unshare.popen.pid).children()

    def start(self, *command):
        enter = ["nsenter", "--target", self.init.pid, "--net", "--uts", "--mount", "--pid"]
        command = [*enter, "env", "--chdir", self.home, *command]
        return harness.Process(command, self.home, {"PATH": PATH})

    def run(self, *command):
        process = self.start(*command)
        process.wait(0)
        return process.output

    def succeeds(self, *command):
        return self.start(*command).wait() == 0

    def power_off(self):
        if self._unshare.popen.poll() is None:
            self.init.kill()
            self._unshare.wait()


class Cluster:
    """Hosts ``a`` and ``b`` have the server's folder ``export`` mounted at ``shared``."""

    def __init__(self, root):
        self.root, self.export, self.shared = root, root / "export", root / "shared"
        self.export.mkdir()
        self.shared.mkdir()
        names = "".join(f"{address} {name}\n" for name, address in ADDRESSES.items())
        (root / "hosts").write_text(f"127.0.0.1 localhost\n{names}")
        self.server, self.a, self.b = (Host(name, root) for name in ADDRESSES)
        self.server.run("ip", "link", "add", "switch", "up", "type", "bridge")
        self.server.run("ip", "address", "add", f"{SERVER}/24", "dev", "switch")
        for host in (self.a, self.b):
            # Only from outside can a host be named by its process id.
            ip = ["nsenter", "--target", self.server.init.pid, "--net", "ip", "link", "add"]
            cable = [f"to-{host.name}", "up", "master", "switch", "type", "veth"]
            end = ["peer", "name", "eth0", "netns", host.init.pid]
            harness.Process([*ip, *cable, *end], root, {"PATH": PATH}).wait(0)
            host.run("ip", "address", "add", f"{ADDRESSES[host.name]}/24", "dev", "eth0")
            host.run("ip", "link", "set", "eth0", "up")

    def set_link(self, host, state):
        self.server.run("ip", "link", "set", f"to-{host.name}", state)

    def mount_sshfs(self):
        keys = [self.root / name for name in ("host_key", "user_key")]
        for key in keys:
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
        settings = {
            "ListenAddress": SERVER,
            "HostKey": keys[0],
            "AuthorizedKeysFile": f"{keys[1]}.pub",
            "StrictModes": "no",
            "PidFile": "none",
            "Subsystem": "sftp internal-sftp",
        }
        config = Path(self.root, "sshd_config")
        config.write_text("".join(f"{key} {value}\n" for key, value in settings.items()))
        self.server.start("/usr/sbin/sshd", "-D", "-e", "-f", config).wait_for("listening")
        options = f"IdentityFile={keys[1]},StrictHostKeyChecking=no,UserKnownHostsFile=/dev/null"
        for host in (self.a, self.b):
            host.run("sshfs", f"server:{self.export}", self.shared, "-F/dev/null", "-o", options)

    def mount_glusterfs(self):
        server, gluster = self.server, ["gluster", "--mode=script", "volume"]
        server.start("glusterd", "--no-daemon")
        harness.wait_until(lambda: server.succeeds(*gluster, "list"), "glusterd")
        server.run(*gluster, "create", "shared", f"server:{self.export}", "force")
        server.run(*gluster, "start", "shared")
        for host in (self.a, self.b):
            host.run("glusterfs", "--volfile-server=server", "--volfile-id=shared", self.shared)

    def close(self):
        for host in (self.a, self.b, self.server):
            host.power_off()
