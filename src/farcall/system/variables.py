"""The rules that tell a program's own environment variables from those of its job, and from credentials."""

import re

# What an engine, a scheduler, a launcher or a terminal sets anew for each job or session.
_OF_THE_JOB = re.compile(
    r"""
    (FARCALL|SLURM|SLURMD|SBATCH|SRUN|SGE|PBS|LSB|HQ|DASK|RAY|DISPY|OMPI|PMI|PMIX|SSH|XDG_SESSION|TMUX|PYTEST)(_.*)?
    | JOB_(ID|NAME) | NSLOTS | NHOSTS | PE_HOSTFILE
    | RANK | LOCAL_RANK | (LOCAL_)?WORLD_SIZE | MASTER_(ADDR|PORT) | USE_LIBUV
    | .*_VISIBLE_DEVICES | GPU_DEVICE_ORDINAL | .*_(NUM|MAX|MAXIMUM|WORKER)_THREADS
    | HOSTNAME | COMPUTERNAME | TMPDIR | TEMP | TMP | PWD | OLDPWD | SHLVL | DISPLAY | TERM | COLUMNS | LINES | _
    """,
    re.VERBOSE,
)
# What else differs between two logins, or between two jobs that run the script.
_OF_THE_LOGIN = re.compile(
    r"""
    (XDG_RUNTIME|DBUS|KRB5CCNAME|VSCODE|TERM|COLORTERM|LS_COLORS|MOTD|WINDOW|STY)(_.*)?
    | WINDOWID | HOST | REMOTEHOST | MAIL
    | ENVIRONMENT | QUEUE | NQUEUES | REQUEST | REQNAME | RESTARTED | JOB_SCRIPT | ARC
    """,
    re.VERBOSE,
)
# These are whole words of a name, so that MAX_TOKENS and KEYWORD are no credentials.
_CREDENTIAL = re.compile(
    r"""
    (.*_)? (TOKEN|SECRETS?|(PG)?PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?|AUTH|APIKEY|(API|ACCESS|PRIVATE|LICENSE)_KEY)
    (_.*)?
    """,
    re.VERBOSE | re.IGNORECASE,
)


def belongs_to_the_job(name: str) -> bool:
    """Return whether the variable describes one job or session: its ids, devices, threads and temporary folder."""
    return bool(_OF_THE_JOB.fullmatch(name))


def belongs_to_the_session(name: str) -> bool:
    """Return whether the variable may differ when the same command is typed again, at another login or in a job."""
    return belongs_to_the_job(name) or bool(_OF_THE_LOGIN.fullmatch(name))


def is_credential(name: str) -> bool:
    """Return whether a word of the name, such as TOKEN or PASSWORD, says that its value is a secret."""
    return bool(_CREDENTIAL.fullmatch(name))


def counts_in_a_journal(name: str) -> bool:
    """Return whether a new value of the variable can make a recorded result out of date."""
    return not belongs_to_the_job(name) and not is_credential(name)
