"""with_slurm.py [OPTIONS] COMMAND...: run a command beside a throw-away SLURM cluster on this machine.

Needs root and Debian's slurm-wlm, and runs only under loopback_only.py. The node "one" claims 8 CPUs, 32 GB, two
GPUs and 400 of the gres "ssd", and is the partition "main". "short" allows one minute. It and "pair" also have the
node "two", of 16 CPUs. A job that passes its memory is killed.

With --accounting, which also needs slurmdbd and mariadb-server-core, the limits that `sacctmgr` sets are enforced.
With --random-ids, jobs are not numbered from 1. MPICH names its shared memory after the job, and cannot start where a
killed job of an earlier cluster has left that name.
"""

import os
import random
import signal
import socket
import subprocess
from pathlib import Path

from daemons import Daemons, ask, becomes_true, end_strays, run_as_root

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
ACCOUNTING = """\
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=127.0.0.1
AccountingStoragePass={folder}/munge.socket
AccountingStorageEnforce=associations,limits,qos
AccountingStorageTRES=gres/gpu
"""
DATABASE = """\
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket
DbdHost=localhost
SlurmUser=root
PidFile={folder}/slurmdbd.pid
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StorageUser=root
"""


def jobs():
    return ask("squeue", "--noheader", "--format=%A").split()


def cancel_jobs():
    if left := jobs():
        ask("scancel", *left)
        becomes_true(lambda: not jobs(), 15)


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def start_accounting(daemons):
    folder = daemons.folder
    with open(folder / "slurm.conf", "a") as file:
        file.write(ACCOUNTING.format(folder=folder))
    (folder / "slurmdbd.conf").touch(0o600)
    (folder / "slurmdbd.conf").write_text(DATABASE.format(folder=folder))
    # slurmdbd stores procedures, which need the system's tables.
    (folder / "database" / "mysql").mkdir(parents=True)
    tables = "use mysql;\n" + Path("/usr/share/mysql/mysql_system_tables.sql").read_text()
    database = ["mariadbd", "--no-defaults", "--user=root", f"--datadir={folder}/database", "--innodb-log-file-size=8M"]
    subprocess.run([*database, "--bootstrap"], input=tables, text=True, capture_output=True, check=True)
    addresses = ["--bind-address=127.0.0.1", f"--socket={folder}/database.socket"]
    daemons.start(*database, "--skip-grant-tables", *addresses, ready=lambda: listens(3306), stop=signal.SIGKILL)
    daemons.start("slurmdbd", "-D", ready=lambda: listens(6819), stop=signal.SIGKILL)
    daemons.run("sacctmgr", "--immediate", "add", "cluster", "throwaway")


def main(command):
    # SLURM resolves names with AI_ADDRCONFIG, for which 127.0.0.1 alone does not count as having IPv4.
    subprocess.run(["ip", "address", "replace", "127.0.0.2/8", "dev", "lo"], check=True)
    with Daemons("slurm") as daemons:
        folder = daemons.folder
        for name in "state", "one", "two":
            (folder / name).mkdir()
        (folder / "gres.conf").write_text(GRES)
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        config = CONFIG.format(host=socket.gethostname().split(".")[0], folder=folder)
        if command[0] == "--random-ids":
            config, command = f"{config}FirstJobId={random.randrange(1000, 60_000_000)}\n", command[1:]
        (folder / "slurm.conf").write_text(config)
        os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
        os.environ["DASK_JOBQUEUE__SLURM__INTERFACE"] = "lo"
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        munge = folder / "munge.socket"
        daemons.start("munged", "--foreground", f"--socket={munge}", *files, ready=munge.exists)
        if command[0] == "--accounting":
            start_accounting(daemons)
            command = command[1:]
        daemons.start("slurmctld", "-D")
        daemons.start("slurmd", "-D", "-N", "one")
        daemons.start("slurmd", "-D", "-N", "two", ready=lambda: ask("sinfo", "--noheader", "--format=%T") == "idle\n")
        daemons.callback(end_strays, f"SLURM_CONF={folder}/slurm.conf", "SLURM_CLUSTER_NAME=throwaway")
        daemons.callback(cancel_jobs)
        return subprocess.call(command)


if __name__ == "__main__":
    run_as_root(main, __doc__)
