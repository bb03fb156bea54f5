"""Refuses objects that hold private keys, or secrets which the program found in its surroundings.

Many of them would pickle without complaint, and so end up on workers and in journals. `os.environ` is sent as its name.
"""

import os
from typing import Any

from ...errors import PackError
from ..registry import Rule

# (start of the module's name, name of the class or of a base). Most clients reach one of these.
_SECRET_HOLDERS = (
    ("boto3.session", "Session"),
    ("botocore.client", "BaseClient"),
    ("botocore.credentials", "CredentialResolver"),
    ("botocore.credentials", "Credentials"),
    ("botocore.credentials", "ReadOnlyCredentials"),
    ("botocore.session", "Session"),
    ("botocore.tokens", "FrozenAuthToken"),
    ("google.auth", "Credentials"),
    ("netrc", "netrc"),
    ("paramiko", "PKey"),
    ("nacl", "SigningKey"),
)
_KEY_LIBRARIES = ("cryptography", "nacl", "rsa")


def rule_for(cls: type) -> Rule | None:
    if cls is type(os.environ):
        return _reduce_environment
    for base in cls.__mro__:
        module, name = str(base.__module__), base.__name__
        if (
            any(module.startswith(start) and name == holder for start, holder in _SECRET_HOLDERS)
            or (module.startswith("azure.identity") and name.endswith("Credential"))
            or (module.startswith(_KEY_LIBRARIES) and name.endswith(("PrivateKey", "PrivateNumbers")))
            or (module.startswith("Crypto") and hasattr(base, "has_private"))
        ):
            return _refuse
    return None


def installed_rule_for(cls: type) -> Rule | None:
    """Refuse only those that other picklers would have refused anyway, for the lock inside."""
    locked = ("BaseClient", "RefreshableCredentials", "Session")
    return rule_for(cls) if any(base.__name__ in locked for base in cls.__mro__) else None


def _reduce_environment(environment: object) -> Any:
    """`from os import environ` means the same as `os.environ`: that of the process which runs the code."""
    return getattr, (os, "environ" if environment is os.environ else "environb")


def _refuse(obj: Any) -> Any:
    cls = type(obj)
    written_in_the_program = cls.__module__ == "botocore.credentials" and getattr(obj, "method", "") == "explicit"
    if written_in_the_program or (hasattr(cls, "has_private") and not obj.has_private()):
        return NotImplemented
    raise PackError(
        f"this {cls.__module__}.{cls.__qualname__} holds credentials or a private key, which are not sent",
        "Let each worker use its own: client = farcall.per_worker(make_client, *args)",
    )
