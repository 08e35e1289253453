"""What the proof prints."""

from collections import Counter

import apps
from shell import clock
from traffic import Traffic

MOST_LISTED = 20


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


def table(scenarios: dict[str, Traffic]) -> None:
    width = max(map(len, scenarios))
    print("\nFailed requests")
    for name, traffic in scenarios.items():
        print(f"  {name.ljust(width)}   {_cell(traffic)}")


def memory(idle: list[float], peaks: list[float]) -> None:
    print(
        f"\nAn agent's resident memory: {min(idle):.1f} to {max(idle):.1f} MiB idle,"
        f" {min(peaks):.1f} to {max(peaks):.1f} MiB at the peak of a drain."
    )
