"""Why a TLS handshake failed, and what to do about it.

`host` is the name that the server had to prove, or None on the server itself.
"""

import ssl

from aionet._sockets.address import is_numeric

# OpenSSL's X509_V_ERR codes.
_OUT_OF_DATE = {9, 10}
_UNTRUSTED = {2, 7, 18, 19, 20, 21}
_WRONG_NAME = {62, 64}


def only_one_side(host: str | None) -> str:
    this, peer = _sides(host)
    return f"the {this} uses TLS and the {peer} does not; pass ssl= on both sides or on neither"


def explain(error: ssl.SSLError, host: str | None) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"TLS failed ({error.verify_message.rstrip('.')}): {_unverified(error, host)}"
    reason = getattr(error, "reason", None) or str(error)
    return f"TLS failed ({reason}): {_not_agreed(reason, host)}"


def _unverified(error: ssl.SSLCertVerificationError, host: str | None) -> str:
    this, peer = _sides(host)
    if error.verify_code in _WRONG_NAME and host is not None:
        return (
            f"the server's certificate does not name {host}; connect to a host that it names, "
            f"or make one with subjectAltName={'IP' if is_numeric(host) else 'DNS'}:{host}"
        )
    if error.verify_code in _UNTRUSTED:
        return (
            f"the {this} does not trust the {peer}'s certificate; "
            "pass ssl= with that certificate, or its authority's, as the CA file"
        )
    if error.verify_code in _OUT_OF_DATE:
        return f"the {peer}'s certificate is not valid now; renew it, or set the hosts' clocks"
    return f"the {this} does not accept the {peer}'s certificate; make a new one"


def _not_agreed(reason: str, host: str | None) -> str:
    this, peer = _sides(host)
    if reason.endswith(("CERTIFICATE_REQUIRED", "DID_NOT_RETURN_A_CERTIFICATE")):
        return (
            "the server wants a certificate from the client; "
            "call load_cert_chain on the client's context"
        )
    if "ALERT" in reason and any(word in reason for word in ("CERTIFICATE", "_CA", "DECRYPT")):
        return f"the {peer} does not accept the {this}'s certificate; the {peer}'s error says why"
    if reason.endswith(("NO_SHARED_CIPHER", "SIGNATURE_ALGORITHM", "HANDSHAKE_FAILURE")):
        return (
            "the server has no certificate, or no cipher that the client has; "
            "call load_cert_chain on the server's context"
        )
    if reason.endswith(("PROTOCOL_VERSION", "UNSUPPORTED_PROTOCOL")):
        return "the two sides have no TLS version in common; widen either context's versions"
    return "check ssl= and the certificates on both sides"


def _sides(host: str | None) -> tuple[str, str]:
    """What to call this side, and its peer."""
    return ("server", "client") if host is None else ("client", "server")
