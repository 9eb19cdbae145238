"""Compute each team's GPU hours and utilisation from Prometheus, minute by minute."""

import json
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from urllib.parse import urlencode

import urllib3

from mlrack.errors import MlrackError
from mlrack.kube import forward
from mlrack.kube.api.transport import ApiError
from mlrack.kube.client import Client
from mlrack.kube.nodes import is_simulated
from mlrack.kube.objects import Obj, Ref, dig, is_condition_true, name_of, namespace_of
from mlrack.kube.rights import sees_all_namespaces
from mlrack.tasks.common.prometheus import API, preferred_prometheus
from mlrack.tasks.monitoring import queries

#: A function that takes a path with its query string, and returns the response's status and body.
HttpGetter = Callable[[str], tuple[int, bytes]]
#: A start and an end, in seconds since the Unix epoch.
TimeSpan = tuple[int, int]

MAX_DAYS = 3660
# A day's samples stay well within Prometheus's limit for one query.
_MINUTE, _DAY = 60, 86400
_PORT = 9090
_FOR_ADMINISTRATORS = (
    "Only an administrator can read past usage, since Prometheus holds every team's data.",
    "`mlrack status` shows the GPUs that your team holds now. Ask them for its GPU hours.",
)


@dataclass
class TeamUsage:
    """A team's GPU minutes: those that it held, those that DCGM measured, and the busy ones."""

    held: float = 0
    measured: float = 0
    working: float = 0

    @property
    def gpu_hours(self) -> float:
        return round(self.held / 60, 2)

    @property
    def utilisation(self) -> float | None:
        """Return the busy time as a percentage of the time that DCGM measured."""
        return round(100 * self.working / self.measured, 1) if self.measured else None


@dataclass
class GpuUsageReport:
    teams: dict[str, TeamUsage] = field(default_factory=lambda: defaultdict(TeamUsage))
    no_data: list[TimeSpan] = field(default_factory=list)
    #: The spans, outside `no_data`, in which GPUs were held but DCGM measured none of them.
    no_utilisation: list[TimeSpan] = field(default_factory=list)


def read_usage(get: HttpGetter, span: TimeSpan) -> GpuUsageReport:
    """Return each team's usage during `span`, which must be in whole minutes.

    A sample stands for the minute before it.
    """
    usage = GpuUsageReport()
    sums = {"held": queries.HELD, "measured": queries.MEASURED, "working": queries.WORKING}
    for start in range(*span, _DAY):
        end = min(start + _DAY, span[1])
        minutes = set(range(start + _MINUTE, end + 1, _MINUTE))
        seen = _minutes_with_samples(get, "count(kube_node_info)", start, end)
        _add_minutes_to_spans(usage.no_data, minutes - seen)
        if not seen:
            continue
        unmeasured = f"count({queries.HELD}) unless count({queries.MEASURED})"
        _add_minutes_to_spans(
            usage.no_utilisation, _minutes_with_samples(get, unmeasured, start, end)
        )
        for name, query in sums.items():
            # The range is a second short, since Prometheus 2 counts both its ends and 3 only one.
            total = f"sum_over_time(({query})[{end - start - 1}s:1m])"
            for series in _query_prometheus(get, "query", query=total, time=end):
                team = usage.teams[series["metric"].get("namespace", "")]
                setattr(team, name, getattr(team, name) + float(series["value"][1]))
    return usage


def cluster_prometheus_getter(client: Client) -> HttpGetter:
    try:
        prometheus = preferred_prometheus(client.list(API, "Prometheus"))
    except ApiError as error:
        if error.status != 403:
            raise
        raise MlrackError(*_FOR_ADMINISTRATORS) from None
    if not prometheus:
        if not sees_all_namespaces(client):
            raise MlrackError(*_FOR_ADMINISTRATORS)
        remedy = "Set `monitoring_enabled = True` and deploy, or give --prometheus URL."
        raise MlrackError("The cluster has no Prometheus.", remedy)
    if any(map(is_simulated, client.list("v1", "Node", metadata_only=True))):
        raise MlrackError(
            "The sandbox runs no container, so its Prometheus has no data.",
            "That needs a real cluster.",
        )
    selector = f"operator.prometheus.io/name={name_of(prometheus)}"
    pods = client.list("v1", "Pod", namespace_of(prometheus), labels=selector)
    if not (pod := next((pod for pod in pods if is_condition_true(pod, "Ready")), None)):
        raise MlrackError(
            f"No pod of {Ref.of(prometheus)} is ready.", "`mlrack doctor` may say why."
        )
    prefix = dig(prometheus, "spec", "routePrefix", default="").rstrip("/")
    return lambda path: forward.request_through_port_forward(
        client, pod, _PORT, "GET", prefix + path
    )


def url_prometheus_getter(url: str) -> HttpGetter:
    def get(path: str) -> tuple[int, bytes]:
        try:
            answer = urllib3.request("GET", url.rstrip("/") + path, retries=False, timeout=150)
        except urllib3.exceptions.HTTPError as error:
            cause = f"No answer from --prometheus: {type(error).__name__}."
            raise MlrackError(cause, "Give a URL such as http://localhost:9090.") from None
        return answer.status, answer.data

    return get


def _query_prometheus(get: HttpGetter, endpoint: str, **parameters: object) -> list[Obj]:
    status, body = get(f"/api/v1/{endpoint}?{urlencode(parameters)}")
    try:
        answer = json.loads(body)
    except ValueError:
        answer = None
    if (result := dig(answer, "data", "result")) is None:
        said = dig(answer, "error", default=f"HTTP {status}, and not its API's answer")
        raise MlrackError(f"Prometheus says: {said}.", "See that it runs, and try again.")
    return list(result)


def _minutes_with_samples(get: HttpGetter, query: str, start: int, end: int) -> set[int]:
    found = _query_prometheus(
        get, "query_range", query=query, start=start + _MINUTE, end=end, step=_MINUTE
    )
    return {int(moment) for series in found for moment, _ in series["values"]}


def _add_minutes_to_spans(spans: list[TimeSpan], minutes: set[int]) -> None:
    for end in sorted(minutes):
        start = end - _MINUTE
        joins = spans and spans[-1][1] == start
        spans.append((spans.pop()[0] if joins else start, end))
