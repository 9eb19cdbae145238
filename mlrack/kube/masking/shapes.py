"""Finds secrets in text by how they look: keys, hashes, tokens, logins and random words."""

import re
from collections.abc import Iterator

from mlrack.kube.masking.names import DIGEST, NO_SECRET

Span = tuple[int, int]


QUOTED = (
    r'''"""[\s\S]*?(?:"""|\Z)|'{3}[\s\S]*?(?:'{3}|\Z)|\\"(?:(?!\\").)*+(?:\\")?'''
    r"""|(?:"(?:[^"\\]|\\[\s\S])*+"|'[^']*+')++|["'].*+"""
)
_VALUE = rf"{QUOTED}|\S++"
# Group 1 is the secret.
_SHAPES = [
    re.compile(pattern)
    for pattern in (
        r"(-----BEGIN [A-Z0-9 ]{0,20}PRIVATE KEY[\s\S]*?(?:-----END [A-Z0-9 ]{1,40}-----|\Z))",
        # Password hashes.
        r"((?:\$(?:2[abxy]?|[156y]|apr1|argon2i?d?|scrypt)\$|pbkdf2[\w:-]{0,20}\$|\{S?SHA\d{0,3}})"
        r"[\w./$=,+-]{8,})",
        # Tokens that say what they are.
        r"(?<![\w-])(eyJ[\w-]{6,}+\.[\w.-]{8,}|A[KS]IA[A-Z0-9]{16}|(?:gh[pousr]_|github_pat_|hf_"
        r"|gl[a-z]{2,4}-|nvapi-|sk-|[sr]k_(?:live|test)_|xox[a-z]-|AIza|ya29\.|hv[sb]\.|npm_|pypi-"
        r"|dckr_pat_|SG\.|AGE-SECRET-KEY-)(?![a-z_.-]++(?![\w-]))[\w.-]{16,})",
        r"(?i)\bbearer +(?![a-z]+\b[ .,:])([\w.~+/=-]{6,})",
        # A login with no scheme before it, as in a DSN.
        r"""(?<![\w.-])[\w.-]{1,64}+:(?!//)([^\s"]{1,128})@(?!sha\d+:)[\w(/\[]""",
        r"(?:^|\s)(?:-[uU]|--(?:proxy-)?user)[ =]?[\"']?[\w.@-]{1,64}+:(?!\d+\b)(\S+)",
        # An address that is all a caller needs.
        r"(?:://hooks\.[\w.-]{1,64}|/(?:web)?hooks?(?:b2)?(?=/[\w-]{0,64}[A-Z\d]{2})"
        r"""|://ntfy\.sh|://hc-ping\.com)/([^\s"']+)|/bot(\d+:[\w-]+)""",
        # Programs and languages that put a space before a password, or nothing.
        r"\b(?:mysql\w{0,8}|mariadb|mongo\w{0,8}|sshpass|redis-cli"
        rf"|(?:docker|podman|registry) login)(?: .{{0,120}}?)? -[pa] ?(?!-)({_VALUE})",
        r"(?im)(?:\b(?:requirepass|masterauth|rootpw|bindpw|wandb login"
        r"|identified (?:with \w{1,40} )?by"
        r"|login \S{1,64} password)"
        rf"|^[ \t]*+\w{{0,40}}(?:password|passwd|_pass)(?=[ \t]++\S++$))[ \t]++({_VALUE})",
        r"\becho (?:-n )?(\S{1,256}) \|.{0,120}--password-stdin",
        r"(?m)^[\w.*-]++:(?:\d{4,5}|\*):[\w*-]++:[\w-]++:(?![\da-f:]++$)(\S++)$",  # .pgpass
        r"(?i)(?:pass(?:word|wd|phrase)|token|api[ _-]?key)(?: is)? (?![=:])"
        rf"(?=[\"']|\\\"|[^\s\d]{{0,40}}\d)({_VALUE})",
    )
]
_URL = re.compile(r"""([A-Za-z][A-Za-z0-9]{0,20})://((?:(?!://|["'][,}\]])\S)*+)""")
# Any other scheme may be a notifier's, whose whole address is its password.
_ORDINARY_SCHEME = re.compile(
    r"https?|wss?|s?ftps?|git|ssh|file|unix|tcp|udp|tls|grpcs?|dns|socks\w*|oci|docker|pullable"
    r"|containerd|o|s3a?|gs|minio|hf|nfs|pvc|hdfs|env|etcd|ldaps?|amqps?|nats|rediss?|mongodb|srv"
    r"|(py)?mysql|mariadb|postgres(ql)?|psycopg2?|sqlite|sqlserver|aws|gce|static|kubernetes|spiffe"
)
_RANDOM_CANDIDATE = re.compile(
    r"-----BEGIN (?:CERTIFICATE|PUBLIC KEY)-----[\w\s+/=\\]*+|([A-Za-z0-9+/_-]{12,}+=*+)"
)


def by_shape(text: str) -> Iterator[Span]:
    for shape in _SHAPES:
        for match in shape.finditer(text):
            start, end = unquoted(text, *match.span(match.lastindex or 0))
            if not NO_SECRET.fullmatch(text, start, end):
                yield start, end
    position = 0
    while url := _URL.search(text, position):
        (start, end), rest = url.span(2), url[2]
        if not _ORDINARY_SCHEME.fullmatch(url[1].lower()):
            yield start, start + len(rest.rstrip("\"'`\\.,)"))
        elif (login := re.sub(r"@sha\d+:", "", rest).rpartition("@")[0]) and login != "git":
            is_path = re.match(r"[^:@]*/", login)
            yield start, start + (0 if is_path else len(login))
        position = max(start, end - 21)  # The next one's scheme may be this one's end.


def by_randomness(text: str, name: str) -> Iterator[Span]:
    for match in _RANDOM_CANDIDATE.finditer(text):
        if _is_base64(token := match[1] or ""):
            yield match.span()
        for piece in re.finditer(r"[A-Za-z0-9]{12,}", token):
            start = match.start() + piece.start()
            if _is_random(piece[0], f"{name[-40:]} {text[max(start - 40, 0) : start]}"):
                yield match.span()
                break


def _is_base64(token: str) -> bool:
    """Its few signs may cut it into pieces that are too short to judge."""
    if re.fullmatch(r"(?:[A-Z]?[a-z]++)++", token):  # Words, as in LessThanOrEqualTo.
        return False
    flips, signs = (len(re.findall(each, token)) for each in (r"[a-z\d][A-Z]", r"[/_-]"))
    upper = sum(map(str.isupper, token))
    return len(token) >= 24 and min(8 * flips, 4 * upper) >= len(token) >= 6 * signs


def _is_random(piece: str, before: str) -> bool:
    runs = len(re.findall(r"[A-Z]?[a-z]+|[A-Z]+|\d+", piece))
    if piece in (piece.lower(), piece.upper()):
        return len(piece) >= 20 and runs >= 5 and not DIGEST.search(before)
    if piece.isalpha() and len(piece) < 16:
        return False
    in_words = sum(map(len, re.findall(r"[A-Z]?[a-z]{3,}", piece)))
    return in_words < 0.55 * len(piece) <= 2 * runs


def unquoted(text: str, start: int, end: int) -> Span:
    value = text[start:end]
    quote = next((each for each in ('"""', "'''", '\\"', '"', "'") if value.startswith(each)), "")
    if quote:
        closed = len(value) >= 2 * len(quote) and value.endswith(quote)
        return start + len(quote), end - len(quote) * closed
    return start, start + len(value.rstrip("\"'`,. \t\r"))
