"""Whether a value is secret, by the name that it goes by.

Names are matched in lower case, with _ between their words and without digits.
"""

import re
from typing import Any

_SECRET_NAME = re.compile(
    r"""pass_?(wor[dt]|wd|phrase|code)|credential|(secret|token)(?!i[sz]|_?review|ary)
    | (api|access|secret|private|priv|auth|app|master|sign(ing)?|encryption|licen[cs]e)_?key
    | ((?<!by)(?<!com)pass|pwd?|psk|(^|_)creds?)(_|$)
    | (^|_)(netrc|keytab|id_(rsa|dsa|ecdsa|ed)|dockercfg|dockerconfigjson|(string|binary)_data)$
    | (^|_)(keys?|(master|basic)?auth|authorization|bearer|jwt|pat|sas|t?otp|pin|salt|pepper|hmac
        |cookies?|session_?id|sig|signature|dsn|licen[cs]e|webhook_ur[il])
      (_(data|value|string|header|hash|id|base|b|hex|pem|json|txt|old|new|prod|dev))*$""",
    re.X,
)
# Such a name says where a secret is, or something else about it.
_ABOUT_A_SECRET = re.compile(
    r"""(^|_|secret|token)((file|user|host)?names?|namespace|refs?|files?|paths?|dir|env|kind|type|mode|method
        |policy|provider|version|image|(?<!webhook_)ur[il]|endpoint|host|port|user|email|issuer
        |aud(iences?)?|enabled?|ttl|timeout|seconds|duration|expir[a-z]+|length|size|count|limit)$
    | (^|_)(topology|label|taint|annotation|public|pub|cache|sort|partition|primary)_keys?$
    | ^(max|min|num)_""",
    re.X,
)
_SECRET_OBJECT = re.compile(r"(^|_)(pull|tls|cert|existing|from)_secrets?$")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_LONGEST_NAME = 128

# Values that are no secret, under any name.
NO_SECRET = re.compile(
    r"""(?i:true|false|yes|no|on|off|none|null|nil|enabled|disabled|required)? | [01~] | \[] | \{}
    | \$\((\w+|cat\ [\w/.$-]+)\) | \$\{\w+} | \$[A-Z_]+ | \{\{[\w\s.$|()-]*}} | \*\*\*(\ \(new\))?
    | \$[a-z_]*(key|token|password|secret) | \.?(/[a-z0-9._-]+){2,}/?""",
    re.X,
)
_OBJECT_NAME = re.compile(r"[a-z0-9./-]*")
_TYPICAL_SECRET_OBJECT = re.compile(r"([a-z]+-){2,}secret|([a-z]+-)+(certs?|tls)")
_LABEL_KEY = re.compile(r"([a-z_-]+|[a-z0-9.-]+\.[a-z]+(/[\w.-]+)?)( +#.*)?")
FLAG = re.compile(r"--?[a-z][a-z0-9._-]*(=.*)?|--?", re.S)
_PORTS = re.compile(r"[\d:]{1,5}(:\d+)?|/[a-z/]*")
# One word of both cases and digits, of letters, digits and odd signs, or of hex digits.
_LIKE_A_PASSWORD = re.compile(
    r"""(?=[^\s/]{8,128}$)(?!\$[({]|[\[{^])(
        (.*[\W_])?(?=[^\W_]*[a-z])(?=[^\W_]*[A-Z])(?=[^\W_]*\d)[^\W_]{6}
        | (?=.*[a-z])(?=.*\d).*[!#$&]
        | (.*[\W_])?(?=\d*[a-f])(?=[a-f]*\d)[\da-f]{12,}$)""",
    re.X,
)
DIGEST = re.compile(
    r"(?i:sha\d|digest|sum|hash|commit|revision|version|image|fetch|\b(ref|tag|git)\b|id\b)"
    r"|\w[:@/.-]$|://$"
)


def is_secret(name: str, value: str = "?") -> bool:
    """Whether that value is one, by its name."""
    words = _words(name)
    if (
        not _SECRET_NAME.search(words)
        or _ABOUT_A_SECRET.search(words)
        or NO_SECRET.fullmatch(value)
    ):
        return False
    if _SECRET_OBJECT.search(words):
        return not _OBJECT_NAME.fullmatch(value)
    if words in ("secret", "webhook_secret") and _TYPICAL_SECRET_OBJECT.fullmatch(value):
        return False
    return not (name == "key" and _LABEL_KEY.fullmatch(value)) and (name, value) != ("KEY", "VALUE")


def _words(name: str) -> str:
    return "_".join(_WORD.findall(name[-_LONGEST_NAME:])).lower()


def is_part_of_secret(name: str, value: str) -> bool:
    """For what lies under a secret name: all but what says where and how it is kept."""
    return not (_ABOUT_A_SECRET.search(_words(name)) or NO_SECRET.fullmatch(value))


def is_doubtful(name: str, value: Any) -> bool:
    """Where a user may write anything, a word that looks like a password is taken for one."""
    if not isinstance(value, str) or not _LIKE_A_PASSWORD.match(value) or "=" in value.rstrip("="):
        return False
    is_ours = name.startswith("mlrack/")
    return not (is_ours or _ABOUT_A_SECRET.search(_words(name)) or DIGEST.search(f"{name[-40:]} "))


def is_flags_secret(flag: str, value: str) -> bool:
    if not flag.startswith("-") or "=" in flag or FLAG.fullmatch(value):
        return False
    if flag in ("-u", "-U", "--user", "--proxy-user"):
        return ":" in value and not _PORTS.fullmatch(value)
    if flag in ("-p", "-a"):
        return not (_PORTS.fullmatch(value) or NO_SECRET.fullmatch(value))
    return " " not in flag and is_secret(flag, value)
