"""systemd's units for a site's unattended runs."""

import getpass
import os
import sys
from pathlib import Path

from mlrack.errors import MlrackError

_SERVICE = """\
[Unit]
Description={description}
Wants=network-online.target
After=network-online.target{after}

[Service]
Type=oneshot
User={user}
WorkingDirectory={site}
{environment}TimeoutStartSec={timeout}
ExecStart={program} {command} --data {report}
# {answer}
SuccessExitStatus={status}
"""
_TIMER = """\
[Unit]
Description={description}

[Timer]
{schedule}

[Install]
WantedBy=timers.target
"""
_UNITS = {
    "drift": {
        "description": "Check the GPU training platform for drift",
        # In the middle of a rebuild, everything would look like drift.
        "after": " mlrack-rebuild.service",
        "command": "plan inventory",
        "timeout": "15min",
        "status": "2",
        "answer": "2 means drift. Without the next line the unit fails on drift.",
        "schedule": "OnCalendar=hourly\nPersistent=true",
    },
    "rebuild": {
        "description": "Rebuild the GPU training platform",
        "after": "",
        "command": "rebuild inventory -y",
        "timeout": "6h",
        "status": "3",
        "answer": "3 means that it only converged, since jobs run.",
        "schedule": "# Not Persistent: a night that was missed must not be made up for by day.\n"
        "OnCalendar=*-*-* 02:30",
    },
}


def timer_files(site: Path) -> dict[Path, str]:
    """Their text, by their path in the site. They run this very mlrack, as this user."""
    site, program = site.resolve(), Path(sys.argv[0]).absolute()
    settings = {key: os.environ.get(key) for key in ("MLRACK_HOME", "MLRACK_MIRROR")}
    paths = {key: Path(path).expanduser().absolute() for key, path in settings.items() if path}
    if not all(str(path).isprintable() for path in (site, program, *paths.values())):
        raise MlrackError("systemd takes no path with a control character.", "Use another folder.")
    shared = {
        "user": getpass.getuser(),
        "site": str(site).replace("%", "%%"),
        "program": _quoted(str(program)),
        "environment": "".join(f"Environment={_quoted(f'{k}={v}')}\n" for k, v in paths.items()),
    }
    return {
        Path("systemd", f"mlrack-{name}.{kind}"): text.format(
            **shared, **unit, report=f"report_file=reports/{name}.json"
        )
        for name, unit in _UNITS.items()
        for kind, text in (("service", _SERVICE), ("timer", _TIMER))
    }


def _quoted(word: str) -> str:
    return '"' + word.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%") + '"'
