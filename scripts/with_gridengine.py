"""with_gridengine.py COMMAND...: run a command beside a throw-away Grid Engine on this machine.

Needs root and what install_gridengine.sh installs, and runs only under loopback_only.py, because Grid Engine has no
authentication. The one node claims 32 GB of "mem_free" and two of "gpu". The queue "main" has 8 slots and the parallel
environment "smp"; "mpi" spreads its slots over nodes. The queue "short" allows one minute.
"""

import os
import re
import signal
import socket
import subprocess
from pathlib import Path

from daemons import Daemons, ask, becomes_true, end_strays, run_as_root

PROGRAMS, SHARE = Path("/usr/lib/gridengine"), Path("/usr/share/gridengine")
CLUSTER = {
    "mailer": "/bin/true",
    "min_uid": 0,
    "min_gid": 0,
    "load_report_time": "00:00:02",
    "login_shells": "none",
    "execd_params": "ENABLE_ADDGRP_KILL=true",
}
SCHEDULER = {
    "schedule_interval": "0:0:1",
    "flush_submit_sec": 1,
    "flush_finish_sec": 1,
    "schedd_job_info": "true",
    "job_load_adjustments": "NONE",
}
PARALLEL_ENVIRONMENT = """\
pe_name {name}
slots 999
user_lists NONE
xuser_lists NONE
start_proc_args NONE
stop_proc_args NONE
allocation_rule {rule}
control_slaves FALSE
job_is_first_task TRUE
urgency_slots min
accounting_summary FALSE
qsort_args NONE
"""
NODE = """\
hostname {host}
load_scaling NONE
complex_values slots=8,gpu=2,mem_free=32G
user_lists NONE
xuser_lists NONE
projects NONE
xprojects NONE
usage_scaling NONE
report_variables NONE
"""


def changed(text, **settings):
    """Lines of a name and a value, with other values for some names."""
    for name, value in settings.items():
        text = re.sub(rf"(?m)^{name}\s.*", f"{name} {value}", text)
    return text


def jobs():
    return {line.split()[0] for line in ask("qstat").splitlines()[2:]}


def delete_jobs():
    if left := jobs():
        ask("qdel", *left)
        becomes_true(lambda: not jobs(), 15)


def create_cell(daemons, host):
    folder, common = daemons.folder, daemons.folder / "default" / "common"
    for part in common, folder / "qmaster", folder / "execd":
        part.mkdir(parents=True)
    for name in "bin", "lib", "utilbin":
        (folder / name).mkdir()
        (folder / name / ask(SHARE / "util" / "arch").strip()).symlink_to(PROGRAMS)
    (folder / "util").symlink_to(SHARE / "util")
    # A client's address must resolve back to its name, and 127.0.0.1 resolves to "localhost".
    (common / "host_aliases").write_text(f"{host} localhost\n")
    (common / "act_qmaster").write_text(f"{host}\n")
    spooling = {
        "spooling_method": "classic",
        "spooling_lib": "libspoolc",
        "spooling_params": f"{common};{folder}/qmaster",
    }
    paths = {"binary_path": folder / "bin", "qmaster_spool_dir": folder / "qmaster"}
    bootstrap = (SHARE / "default-bootstrap").read_text()
    (common / "bootstrap").write_text(changed(bootstrap, admin_user="none", ignore_fqdn="true", **spooling, **paths))
    cluster = (SHARE / "default-configuration").read_text()
    (folder / "global").write_text(changed(cluster, execd_spool_dir=folder / "execd", **CLUSTER))
    daemons.run("spoolinit", *spooling.values(), "init")
    daemons.run("spooldefaults", "configuration", folder / "global")
    daemons.run("spooldefaults", "complexes", SHARE / "util" / "resources" / "centry")
    daemons.run("spooldefaults", "usersets", SHARE / "util" / "resources" / "usersets")
    daemons.run("spooldefaults", "managers", "root")


def configure(daemons, host):
    def load(option, text):
        (daemons.folder / "settings").write_text(text)
        daemons.run("qconf", option, daemons.folder / "settings")

    daemons.run("qconf", "-as", host)
    load("-Msconf", changed(ask("qconf", "-ssconf"), **SCHEDULER))
    load("-Mc", changed(ask("qconf", "-sc"), mem_free="mf MEMORY <= YES YES 0 0") + "gpu gpu INT <= YES JOB 0 0\n")
    load("-Ap", PARALLEL_ENVIRONMENT.format(name="mpi", rule="$round_robin"))
    load("-Ap", PARALLEL_ENVIRONMENT.format(name="smp", rule="$pe_slots"))
    load("-Ae", NODE.format(host=host))
    queue = changed(
        ask("qconf", "-sq"), hostlist=host, slots=8, pe_list="mpi smp", load_thresholds="NONE", notify="0:0:3"
    )
    load("-Aq", changed(queue, qname="main"))
    load("-Aq", changed(queue, qname="short", seq_no=1, h_rt="0:1:0"))


def main(command):
    host = socket.gethostname()
    with Daemons("gridengine") as daemons:
        os.environ.update(SGE_ROOT=str(daemons.folder), SGE_CELL="default", PATH=f"{PROGRAMS}:{os.environ['PATH']}")
        os.environ.update(SGE_QMASTER_PORT="6444", SGE_EXECD_PORT="6445")
        create_cell(daemons, host)
        in_foreground = "env", "SGE_ND=1"
        daemons.start(*in_foreground, "sge_qmaster", ready=lambda: ask("qconf", "-sh"), stop=signal.SIGKILL)
        configure(daemons, host)
        # The line of a queue ends with its states, and has none once its node reports.
        is_up = re.compile(r"(?m)^main@\S+( +\S+){4} *$").search
        daemons.start(*in_foreground, "sge_execd", ready=lambda: is_up(ask("qstat", "-f")), stop=signal.SIGKILL)
        daemons.callback(end_strays, f"SGE_ROOT={daemons.folder}", "ENVIRONMENT=BATCH")
        daemons.callback(delete_jobs)
        return subprocess.call(command)


if __name__ == "__main__":
    run_as_root(main, __doc__)
