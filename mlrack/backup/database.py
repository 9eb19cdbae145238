"""Dump and load the databases of Pipelines or Katib, with the MySQL clients in the server's pod."""

import base64
import gzip
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import BinaryIO

from mlrack.backup.layout import CHUNK
from mlrack.backup.stores import MYSQL_PORT, DatabaseOrObjectStore, SecretData
from mlrack.errors import MlrackError
from mlrack.kube import command
from mlrack.kube.client import Client
from mlrack.kube.wait import Gate, PendingReason
from mlrack.progress import show_progress
from mlrack.site import Site

# The login comes on the first line of stdin, because a command's arguments go into the audit log.
# The script drains the input that a failed program left, or the program's error could be lost with
# the connection.
_LOGGED_IN = """
IFS=: read -r user password
export MYSQL_PWD="$(echo "$password" | base64 -d)"
program=$1
shift
"$program" --user="$(echo "$user" | base64 -d)" "$@"
status=$?
cat >/dev/null
exit $status
"""
# The clients use TCP, on which the temporary server that initialises an empty data folder does not
# listen.
_OPTIONS = (
    *("--host=127.0.0.1", f"--port={MYSQL_PORT}"),
    *("--default-character-set=utf8mb4", "--max-allowed-packet=1G"),
)
_DUMP = (
    *("--single-transaction", "--routines", "--events", "--hex-blob", "--no-tablespaces"),
    *("--set-gtid-purged=OFF", "--add-drop-database", "--databases", "--"),
)
# MySQL's accounts stay out of a backup, so a restore cannot change the password that is in use.
_NOT_MYSQLS = "NOT IN ('information_schema', 'mysql', 'performance_schema', 'sys')"
_NOT_A_SAMPLE = (
    "Name NOT IN ('tutorial-data-passing-in-python-components', 'tutorial-dsl-control-structures')"
)
_NONE = "FALSE"
# The tables that a new Pipelines fills by itself, each with the SQL condition for users' rows.
_USERS_ROWS = {
    "pipelines": _NOT_A_SAMPLE,
    "pipeline_versions": _NOT_A_SAMPLE,
    "experiments": "Name <> 'Default'",
    **dict.fromkeys(("db_statuses", "default_experiments", "resource_references"), _NONE),
    **dict.fromkeys(("MLMDEnv", "ParentType", "Type", "TypeProperty"), _NONE),
}
# The tables and columns in which Pipelines names a recurring run by its ScheduledWorkflow's UID.
_SCHEDULE_COLUMNS = (
    ("jobs", "UUID"),
    ("run_details", "JobUUID"),
    ("resource_references", "ResourceUUID"),
    ("resource_references", "ReferenceUUID"),
)


class MysqlSession(Gate):
    """A session with the MySQL server of Pipelines or Katib.

    The constructor waits until MySQL answers, since the pod can be Ready before that.
    """

    subject = "MySQL"

    def __init__(
        self, site: Site, store: DatabaseOrObjectStore, logins: Sequence[SecretData]
    ) -> None:
        self._site, self._store, self._pod = site, store, store.ready_pod(site)
        root = base64.b64encode(b"root").decode()
        #: The logins that MySQL has not rejected. The first one is in use.
        self._logins = [
            f"{keys.get('username') or root}:{keys.get(store.password_key, '')}\n".encode()
            for keys in logins
        ]
        site.waiter.wait([self])

    def check(self, client: Client) -> PendingReason | None:
        try:
            self._query("SELECT 1")
        except command.PodCommandFailed as error:
            if "ERROR 2003" in error.cause:
                return PendingReason("it does not listen yet")
            if "ERROR 1045" not in error.cause:
                raise
            del self._logins[0]
            if self._logins:
                return self.check(client)
            remedy = f"Put the database's original password into {self._store.secret}."
            raise MlrackError(error.cause, remedy) from None
        return None

    def tables_with_user_data(self) -> list[str]:
        """Return the tables that have rows which a new installation would not have."""
        tables = self._query(
            "SELECT JSON_ARRAY(table_schema, table_name) FROM information_schema.tables "
            f"WHERE table_type = 'BASE TABLE' AND table_schema {_NOT_MYSQLS}"
        )
        questions = "".join(
            f"SELECT EXISTS(SELECT 1 FROM {_quote_name(schema)}.{_quote_name(table)} "
            f"WHERE {_USERS_ROWS.get(table, 'TRUE')});\n"
            for schema, table in map(json.loads, tables)
        )
        answers = zip(tables, self._query(questions), strict=True)
        return sorted(".".join(json.loads(table)) for table, answer in answers if answer == b"1")

    def dump(self, file: BinaryIO) -> None:
        names = self._query(
            "SELECT JSON_QUOTE(schema_name) FROM information_schema.schemata "
            f"WHERE schema_name {_NOT_MYSQLS}"
        )
        with (
            show_progress(
                self._site, f"Saving the database in {self._store.deployment}"
            ) as advance,
            gzip.GzipFile("", "wb", compresslevel=3, fileobj=file) as packed,
        ):
            end = b""
            for chunk in (
                self._run_mysql_program("mysqldump", *_DUMP, *map(json.loads, names))
                if names
                else ()
            ):
                packed.write(chunk)
                advance(len(chunk))
                end = (end + chunk)[-100:]
            if names and b"\n-- Dump completed on " not in end:
                raise MlrackError("MySQL's dump was cut off on its way here.", "Run again.")

    def load(self, file: BinaryIO) -> None:
        # A row's INSERT statement in the dump is longer than the one that Pipelines sent.
        self._query("SET GLOBAL max_allowed_packet = 1073741824")
        title = f"Restoring the database in {self._store.deployment}"
        with show_progress(self._site, title) as advance, gzip.open(file) as dump:

            def statements() -> Iterator[bytes]:
                # The lock makes this load wait for that of a killed run, which may still be going.
                yield b"DO GET_LOCK('mlrack restore', -1);\n"
                while chunk := dump.read(CHUNK):
                    yield chunk
                    advance(len(chunk))
                yield b"SELECT 'loaded';\n"

            if self._query(statements()) != [b"loaded"]:
                raise MlrackError("The dump was cut off on its way to MySQL.", "Run again.")

    def replace_recurring_run_uids(self, uids: Mapping[str, str]) -> None:
        """Replace the old UIDs of restored recurring runs in Pipelines' database with new ones."""
        if not (
            pairs := [
                (_sql_hex_literal(old), _sql_hex_literal(new))
                for old, new in uids.items()
                if old != new
            ]
        ):
            return
        cases = " ".join(f"WHEN {old} THEN {new}" for old, new in pairs)
        olds = ", ".join(old for old, _ in pairs)
        wanted = ", ".join(f"('{table}', '{column}')" for table, column in _SCHEDULE_COLUMNS)
        found = self._query(
            "SELECT JSON_ARRAY(table_schema, table_name, column_name) "
            f"FROM information_schema.columns WHERE (table_name, column_name) IN ({wanted})"
        )
        updates = (
            f"UPDATE {_quote_name(schema)}.{table} SET {column} = CASE {column} {cases} END "
            f"WHERE {column} IN ({olds});\n"
            for schema, table, column in map(json.loads, found)
        )
        self._query("".join(updates))

    def _query(self, sql: str | Iterable[bytes]) -> list[bytes]:
        # In binary mode, mysql does not interpret anything in its input as a client command.
        options = ("--batch", "--raw", "--skip-column-names", "--binary-mode")
        stdin = [sql.encode()] if isinstance(sql, str) else sql
        return b"".join(self._run_mysql_program("mysql", *options, stdin=stdin)).splitlines()

    def _run_mysql_program(
        self, program: str, *words: str, stdin: Iterable[bytes] = ()
    ) -> Iterator[bytes]:
        return command.exec_in_pod(
            self._site.cluster,
            self._pod,
            self._store.deployment,
            ["sh", "-c", _LOGGED_IN, "sh", program, *_OPTIONS, *words],
            chain(self._logins[:1], stdin),
            self._site.settings.wait_timeout,
        )


def _quote_name(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


def _sql_hex_literal(value: str) -> str:
    return f"x'{value.encode().hex()}'"
