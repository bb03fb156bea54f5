"""with_sshd.py COMMAND...: run a command beside a throw-away OpenSSH server.

Needs root and Debian's openssh-server, and runs only under loopback_only.py. For the command, `ssh` knows these hosts:

    site       logs in to an empty home, SITE_HOME, with the system's Python and no package index
    stranger   the same server, with a key that it refuses
    impostor   the same server, whose host key is not the one on record
    nowhere    a port on which nothing listens

SITE_HIDES lists folders that logins must not see, separated by colons. SITE_HOME/.profile is read at each login, and
SITE_HOME/small is a disk of 2 MB. SLURM_CONF is passed on, so this nests inside with_slurm.py.
"""

import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SERVER = """\
ListenAddress 127.0.0.1:{port}
HostKey {folder}/host
AuthorizedKeysFile {folder}/user.pub
PidFile none
StrictModes no
UsePAM no
PasswordAuthentication no
SetEnv HOME={folder}/home
ForceCommand {folder}/login
"""
CLIENT = """\
Host nowhere
    Port {closed_port}
Host impostor
    HostKeyAlias impostor
Host stranger
    IdentityFile {folder}/other
Host * !stranger
    IdentityFile {folder}/user
Host *
    HostName 127.0.0.1
    Port {port}
    BatchMode yes
    IdentitiesOnly yes
    IdentityAgent none
    StrictHostKeyChecking yes
    UserKnownHostsFile {folder}/known_hosts
"""
LOGIN = """\
#!/bin/sh
export HOME={folder}/home PATH=/usr/bin:/bin {slurm}
export PIP_CONFIG_FILE=/dev/null PIP_NO_INDEX=1 UV_NO_CONFIG=1 UV_OFFLINE=1
cd && . ./.profile && exec /bin/sh -c "$SSH_ORIGINAL_COMMAND"
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def set_up(folder):
    (folder / "home" / "small").mkdir(parents=True)
    (folder / "home" / ".profile").write_text("echo Welcome to the site\n")
    (folder / "bin").mkdir()
    for key in "host", "user", "other":
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    port, slurm = free_port(), f"SLURM_CONF={os.environ['SLURM_CONF']}" if "SLURM_CONF" in os.environ else ""
    host_key, other_key = (folder / "host.pub").read_text(), (folder / "other.pub").read_text()
    (folder / "known_hosts").write_text(f"[127.0.0.1]:{port} {host_key}impostor {other_key}")
    (folder / "sshd_config").write_text(SERVER.format(folder=folder, port=port))
    (folder / "config").write_text(CLIENT.format(folder=folder, port=port, closed_port=free_port()))
    (folder / "login").write_text(LOGIN.format(folder=folder, slurm=slurm))
    (folder / "bin" / "ssh").write_text(f'#!/bin/sh\nexec /usr/bin/ssh -F {folder}/config "$@"\n')
    for program in folder / "login", folder / "bin" / "ssh":
        program.chmod(0o755)


def main(command):
    os.makedirs("/run/sshd", exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="sshd-", dir="/tmp", ignore_cleanup_errors=True) as name:
        set_up(folder := Path(name))
        os.environ.update(
            PATH=f"{folder}/bin:{os.environ['PATH']}", SITE_HOME=f"{folder}/home", SITE_LOG=f"{folder}/log"
        )
        hidden = filter(None, os.environ.get("SITE_HIDES", "").split(":"))
        steps = [f"mount -t tmpfs none {shlex.quote(path)}" for path in hidden]
        steps += [f"mount -t tmpfs -o size=2m none {folder}/home/small"]
        steps += [f"exec /usr/sbin/sshd -D -E {folder}/log -f {folder}/sshd_config"]
        with subprocess.Popen(["unshare", "--mount", "sh", "-ec", "\n".join(steps)], cwd="/", stdout=2) as server:
            try:
                deadline = time.monotonic() + 30
                while subprocess.run(["ssh", "-n", "site", "true"], capture_output=True).returncode:
                    if time.monotonic() > deadline or server.poll() is not None:
                        sys.exit(f"sshd did not start:\n{''.join(log.read_text() for log in folder.glob('log'))}")
                    time.sleep(0.1)
                return subprocess.call(command)
            finally:
                server.terminate()


if __name__ == "__main__":
    if len(sys.argv) < 2 or os.geteuid() or not os.environ.get("LOOPBACK_ONLY"):
        sys.exit(__doc__)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    sys.exit(main(sys.argv[1:]))
