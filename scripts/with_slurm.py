"""with_slurm.py COMMAND...: run a command beside a throw-away SLURM cluster on this machine.

Needs root and Debian's slurm-wlm, and runs only under loopback_only.py. The node "one" claims 8 CPUs, 32 GB, two
GPUs and 400 of the gres "ssd", and is the partition "main". "short" allows one minute. It and "pair" also have the
node "two", of 16 CPUs. A job that passes its memory is killed.
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CONFIG = """\
ClusterName=throwaway
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
SlurmdUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/linux
JobAcctGatherFrequency=1
JobAcctGatherParams=OverMemoryKill
GresTypes=gpu,ssd
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=500
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
ReturnToService=2
KillWait=3
NodeName=one NodeHostname={host} NodeAddr=127.0.0.1 Port=6821 CPUs=8 RealMemory=32000 Gres=gpu:2,ssd:400
NodeName=two NodeHostname={host} NodeAddr=127.0.0.1 Port=6822 CPUs=16 RealMemory=16000
PartitionName=main Nodes=one Default=YES MaxTime=INFINITE State=UP
PartitionName=pair Nodes=ALL MaxTime=INFINITE DefaultTime=10 State=UP
PartitionName=short Nodes=ALL MaxTime=1 State=UP
"""
GRES = """\
NodeName=one Name=gpu File=/dev/null
NodeName=one Name=gpu File=/dev/zero
NodeName=one Name=ssd Count=400
"""


def ask(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=30).stdout.split()


def becomes_true(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return True


def cancel_jobs():
    if jobs := ask("squeue", "--noheader", "--format=%A"):
        ask("scancel", *jobs)
        becomes_true(lambda: not ask("squeue", "--noheader"), 15)


def end_strays(configuration):
    """Without cgroups SLURM loses track of a job's process once its parent has gone."""
    marks = {f"SLURM_CONF={configuration}".encode(), b"SLURM_CLUSTER_NAME=throwaway"}
    for path in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            if marks <= set(path.read_bytes().split(b"\0")):
                os.kill(int(path.parent.name), signal.SIGKILL)


def main(command):
    # SLURM resolves names with AI_ADDRCONFIG, for which 127.0.0.1 alone does not count as having IPv4.
    subprocess.run(["ip", "address", "replace", "127.0.0.2/8", "dev", "lo"], check=True)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp")))
        folder.chmod(0o755)
        log = stack.enter_context(open(folder / "log", "wb"))

        def start(daemon, *options, ready=lambda: True):
            process = subprocess.Popen([daemon, *options], stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            stack.enter_context(process)
            stack.callback(process.terminate)
            if not becomes_true(ready, 40):
                sys.exit(f"{daemon} did not start:\n{(folder / 'log').read_text()[-4000:]}")

        for name in "state", "one", "two":
            (folder / name).mkdir()
        (folder / "gres.conf").write_text(GRES)
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "slurm.conf").write_text(CONFIG.format(host=socket.gethostname().split(".")[0], folder=folder))
        os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
        os.environ["DASK_JOBQUEUE__SLURM__INTERFACE"] = "lo"
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        munge = folder / "munge.socket"
        start("munged", "--foreground", f"--socket={munge}", *files, ready=munge.exists)
        start("slurmctld", "-D")
        start("slurmd", "-D", "-N", "one")
        start("slurmd", "-D", "-N", "two", ready=lambda: ask("sinfo", "--noheader", "--format=%T") == ["idle"])
        stack.callback(end_strays, folder / "slurm.conf")
        stack.callback(cancel_jobs)
        return subprocess.call(command)


if __name__ == "__main__":
    if len(sys.argv) < 2 or os.geteuid() or not os.environ.get("LOOPBACK_ONLY"):
        sys.exit(__doc__)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    sys.exit(main(sys.argv[1:]))
