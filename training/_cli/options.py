"""The parser and the options that commands share: time-outs, the token and TLS."""

import argparse
import os
import ssl
from pathlib import Path
from typing import Any, NoReturn

from training._errors import InputError
from training._recipes.settings import read_text

TOKEN_VARIABLE = "AIONET_TOKEN"

_MAX_SECONDS = 10**9


class CommandParser(argparse.ArgumentParser):
    """Keeps the layout of its description, and refuses in one line."""

    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would stop working with the next option added.
        super().__init__(
            allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter, **options
        )

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def seconds(text: str) -> float:
    """The type of a `--timeout`."""
    try:
        if 0 < (value := float(text)) <= _MAX_SECONDS:
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a finite number of seconds above 0, not {text!r}")


class _RefuseToken(argparse.Action):
    """Without it, argparse would echo the secret as an unknown argument."""

    def __call__(self, *_arguments: object, **_options: object) -> None:
        raise InputError(
            "a token in an argument is visible to every user of the machine. "
            f"Set {TOKEN_VARIABLE}, or pass --token-file."
        )


def add_token_option(parser: argparse.ArgumentParser) -> None:
    """Add `--token-file`, whose value goes to `read_token`."""
    parser.add_argument(
        "--token-file",
        type=Path,
        metavar="FILE",
        help=f"a file that holds the shared secret (default: ${TOKEN_VARIABLE}, if set)",
    )
    parser.add_argument("--token", action=_RefuseToken, help=argparse.SUPPRESS)


def add_client_options(parser: argparse.ArgumentParser) -> None:
    """Add `--token-file`, and the TLS options that `client_context` reads."""
    add_token_option(parser)
    parser.add_argument(
        "--tls", action="store_true", help="connect with TLS, trusting the system's authorities"
    )
    parser.add_argument(
        "--tls-ca",
        type=Path,
        metavar="FILE",
        help="connect with TLS, trusting the certificates in this PEM file",
    )


def read_token(path: Path | None) -> str | None:
    """Return the token in the file or else in the environment, less any space around it."""
    from aionet._internal import MAX_TOKEN_BYTES  # here, so that --help loads no NumPy

    if path is not None:
        source, text = f"the token file {str(path)!r}", read_text(path)
    elif TOKEN_VARIABLE in os.environ:
        source, text = TOKEN_VARIABLE, os.environ[TOKEN_VARIABLE]
    else:
        return None
    token = text.strip()
    if not token:  # Taking this for "no token" would open a server that was meant to be closed.
        raise InputError(f"{source} is empty. Put the secret in it, or do without it.")
    if not token.isprintable() or len(token.encode()) > MAX_TOKEN_BYTES:
        raise InputError(
            f"{source} must hold only the secret: one printable line "
            f"of at most {MAX_TOKEN_BYTES} bytes."
        )
    return token


def client_context(arguments: argparse.Namespace) -> ssl.SSLContext | None:
    """Return the context that `--tls` or `--tls-ca` asks for, if either does."""
    if not arguments.tls and arguments.tls_ca is None:
        return None
    try:
        return ssl.create_default_context(cafile=arguments.tls_ca)
    except OSError as error:
        raise InputError(
            f"--tls-ca: cannot load {str(arguments.tls_ca)!r}: {error.strerror}. "
            "Name a PEM file of certificates."
        ) from None


def server_context(certificate: Path, key: Path | None) -> ssl.SSLContext:
    """Return a server's context. Without `key`, the certificate's file must hold it too."""

    def refuse_password() -> str:
        raise InputError(f"the TLS key {str(key or certificate)!r} has a password. Remove it.")

    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate, key, refuse_password)
    except OSError as error:
        if key is None and isinstance(error, ssl.SSLError) and _lacks_key(certificate):
            raise InputError(
                f"{str(certificate)!r} holds no private key. Name the key's PEM file too, "
                "with --tls-key, or with tls_key in a server's file."
            ) from None
        files = " and ".join(repr(str(path)) for path in (certificate, key) if path is not None)
        raise InputError(
            f"cannot load the TLS certificate and key from {files}: {error.strerror}. "
            "Both must be PEM, and belong together."
        ) from None
    return context


def _lacks_key(certificate: Path) -> bool:
    contents = certificate.read_bytes()
    return b"BEGIN CERTIFICATE" in contents and b"PRIVATE KEY" not in contents
