"""What the proof prints."""

from collections import Counter
from dataclasses import dataclass

import apps
from shell import clock
from traffic import Traffic

MOST_LISTED = 20


@dataclass(frozen=True)
class Result:
    traffic: Traffic
    # The apps that had fewer ready pods than replicas at some moment.
    short: list[apps.App]


def failures(traffic: Traffic) -> None:
    for request in traffic.failed()[:MOST_LISTED]:
        ended = clock(request.ended) if request.ended else "never"
        print(f"  sent {clock(request.sent)}, ended {ended}: {request.app.name} {request.path}: {request.error}")


def _cell(traffic: Traffic) -> str:
    failed = Counter(request.app for request in traffic.failed())
    shares = ", ".join(f"{app.name} {failed[app]}" for app in apps.ALL if failed[app])
    resent = sum(request.is_resent for request in traffic.requests)
    remarks = (f" ({shares})" if shares else "") + (f"; {resent} sent again on a new connection" if resent else "")
    return f"{failed.total()} of {len(traffic.requests)}{remarks}"


def table(title: str, results: dict[str, Result]) -> None:
    width = max(map(len, results))
    print(f"\n{title}: failed requests | apps that lost a replica")
    for name, result in results.items():
        short = ", ".join(app.name for app in result.short)
        print(f"  {name.ljust(width)}   {_cell(result.traffic)} | {len(result.short)} of {len(apps.MOVABLE)} ({short})")


def memory(idle: list[float], peaks: list[float]) -> None:
    print(
        f"\nAn agent's resident memory: {min(idle):.1f} to {max(idle):.1f} MiB idle,"
        f" {min(peaks):.1f} to {max(peaks):.1f} MiB at the peak of a drain."
    )
