"""Recognising that a package index, git host or model store did not answer.

That takes two things: words for trouble on the network, and a sign that the other side was not
the cell's own server or one of its ranks.
"""

from __future__ import annotations

import ipaddress
import re

_STATUS = r"(?:408|429|50[0234]|52[0-4])"
_NO_DNS = re.compile(
    r"Temporary failure (?:in name resolution|resolving)|EAI_AGAIN|server misbehaving"
)
_TROUBLE = re.compile(
    # The name could not be looked up.
    r"name or service not known|nodename nor servname|no address associated with hostname"
    r"|(?:could not|couldn't|unable to|failed to) resolve (?:host|proxy|')|getaddrinfo failed"
    r"|failed to lookup address|dns error|\bENOTFOUND\b|no such host"
    # There was no connection, or it broke.
    r"|connection (?:refused|reset|aborted|timed out|closed|failed|broken:)"
    r"|network is unreachable|no route to host|\bE(?:CONNREFUSED|CONNRESET|TIMEDOUT|NETUNREACH)\b"
    r"|(?:could not|couldn't|failed to|unable to|cannot) connect|all attempts to connect"
    r"|couldn't reach .{0,200}(?:Connect|Timeout|Proxy)"
    r"|failed to establish a new connection|remote end (?:closed connection|hung up)"
    r"|empty reply from server|early EOF|unexpected disconnect|IncompleteRead|server disconnected"
    r"|transfer closed with|not closed cleanly|socket hang up|retrieval incomplete"
    r"|not enough bytes were received"
    r"|UNEXPECTED_EOF|EOF occurred in violation|non-properly terminated|SSL_ERROR_SYSCALL"
    # It was too slow.
    r"|timed out|(?:read|connect|socket|network|i/o|handshake)[ _]?timeout|timeout was reached"
    r"|operation too slow|CAS service error.{0,200}(?:Timer expired|Reqwest|connect error)"
    # It answered that it is unwell.
    rf"|\b{_STATUS}:? \(?(?:(?:client|server) error|error responses|too many requests|internal"
    r"|bad gateway|service (?:temporarily )?unavailable|gateway time|request time)"
    rf"|\b{_STATUS}[ :,-]+(?:internal server|bad gateway|service|gateway|too many)"
    rf"|(?:HTTP(?:/[\d.]+)?|(?:error|exception|status)(?: code)?|response)[:=]? ?[('E]?{_STATUS}\b"
    rf"|\bcode E{_STATUS}\b|toomanyrequests|\(SlowDown\)|ServiceUnavailable",
    re.IGNORECASE,
)
# These say that trouble is likely, and less about its kind.
GAVE_UP = re.compile(
    r"Max retries exceeded|error sending request|Request failed after \d+ retries"
    r"|An error happened while trying to locate the files? on the Hub"
)
# The other side answered, or the client refused to talk to it. Another try would end alike.
ANSWERED = re.compile(
    r"CERTIFICATE_VERIFY_FAILED|certificate (?:verif|problem)|invalid peer certificate"
    r"|\b40[134]:? (?:Client Error|Not Found|Forbidden|Unauthorized)"
    r"|(?i:error|HTTP):? 40[134]\b"
)

_HUB = re.compile(
    r"huggingface\.co|\bhf\.co\b|hf-mirror\.|HfHubHTTPError|huggingface_hub[./](?!inference)"
    r"|CAS service error|\bhf_xet\b|hf_transfer|on the Hub\b|Requests: you have reached your"
    r"|Too Many Requests for url(?!: \S{0,200}/simple/)"
)
# These tools only download, so even a mirror on this machine is not the cell's own server.
_DOWNLOADER = re.compile(
    r"pip[./]_(?:vendor|internal)|Could not (?:install packages|fetch URL|install requirement)"
    r"|after connection broken by .{0,600}: /(?:\S{0,200}/)?(?:simple|packages|whl)/"
    r"|Failed to (?:fetch|download)|while getting http|/simple/"
    r"|Conda\w{0,20}Error|Download error \(\d+\)|\b(?:lib)?mamba\b|repodata\.json"
    r"|^(?:Err:\d+|[EW]:) |\bnpm (?:ERR!|error)|ERR_PNPM|All attempts to connect to"
    r"|Error response from daemon|\[nltk_data\]"
    r"|fatal: unable to access|RPC failed|fetch-pack|fatal: (?:early EOF|the remote end)"
    r"|Could not read from remote repository|batch response:|Curl error \(\d+\)"
    r"|torch/hub\.py|\burlretrieve\b|\b_?download_(?:url|file|and_)",
    re.MULTILINE,
)
_NAME = r"['\"\u2018]?([\w-]{1,63}\.[\w.-]{1,200}|localhost)"
_HOST = re.compile(
    r"\b(?:https?|ftp|git|ssh)://(?:[^/@\s]{1,200}@)?(\[[\w:]{2,40}\]|[\w.-]{1,200})"
    rf"|\bhost(?:name| address)?(?:=|:? ){_NAME}"
    rf"|(?i:connect(?:ing|ion)? to|resolve|resolving) {_NAME}"
)
_PRIVATE_NAME = re.compile(r"^[^.]*$|\.(?:local|localhost|localdomain|internal|svc)$")
# curl names no host in these. Scripts use it on their own servers too, where a refusal or an
# error status is common. A transfer that breaks half way is not.
_BROKEN_DOWNLOAD = re.compile(r"curl: \((?:6|18|35|92)\)")
_DOWNLOADING = re.compile(r"(?i:download)|% Total +% Received|Cloning into|\b(?:gs|s3)://")
# A request to this machine does not end in these.
_NOT_LOCAL = re.compile(
    r"(?:urlopen error|ConnectError).{0,40}(?:Network is unreachable|Name or service|nodename nor)"
)
# A link to a manual is not the other side.
_ADVICE = re.compile(
    r"(?i:\b(?:see|visit|refer to|read|report|information|details|help)\b)[^\n]{0,40}?https?://\S+"
    r"|https?://\S{0,200}?(?:\bdocs?[./]|readthedocs|/issues\b|troubleshoot)\S*"
)
_BETWEEN_RANKS = re.compile(
    r"c10d|TCPStore|\b[Gg]loo\b|NCCL|[Rr]endezvous|torch[./]distributed|by peer \["
)


def trouble_in(text: str) -> re.Match[str] | None:
    """Find the words that say most about what went wrong on the network."""
    found = _NO_DNS.search(text) or _TROUBLE.search(text) or GAVE_UP.search(text)
    return None if found is None or ANSWERED.search(text) else found


def outage_cause(message: str, context: str = "") -> str | None:
    """Return `hub` or `network` if the message tells of an outage.

    `context` is what else shows who was being asked: a traceback's frames, or the lines above.
    """
    if not trouble_in(message):
        return None
    both = _ADVICE.sub("", f"{message}\n{context}")
    if _HUB.search(both):
        return "hub"
    if _DOWNLOADER.search(both) or _BROKEN_DOWNLOAD.search(message):
        return "network"
    if _BETWEEN_RANKS.search(message):
        return None
    if _NO_DNS.search(message):
        return "network"
    hosts = hosts_in(message) or hosts_in(context)[-1:]
    if not hosts:
        return "network" if _DOWNLOADING.search(both) or _NOT_LOCAL.search(message) else None
    return None if any(map(_is_own, hosts)) else "network"


def hosts_in(text: str) -> list[str]:
    text = _ADVICE.sub("", text)
    return [found[found.lastindex or 0].strip("[].") for found in _HOST.finditer(text)]


def _is_own(host: str) -> bool:
    """Whether the host is likely to be this machine, or another of the same job."""
    try:
        return not ipaddress.ip_address(host).is_global
    except ValueError:
        return bool(_PRIVATE_NAME.search(host))
