"""Pure rules over a key's ledger: what a report changes, and which operations may start."""

import hashlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import orjson
from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python

from longwatch.core.keys import InvalidKey, check_key
from longwatch.core.pass_summary import FAULTS_NAMED
from longwatch.core.step_types import to_plain
from longwatch.core.text import first_and_count, one_line
from longwatch.core.wire.keys import Cause, Effects, Fault, KeyState
from longwatch.core.wire.operations import Ledger, LedgerEntry, OperationStates, Report

# These keep a key's state well inside one Temporal payload. Replay depends on them: change one only behind
# `workflow.patched`.
MOST_OPEN = 1000
MOST_WANTED = 10_000
LARGEST_INPUT = 64 * 1024
LARGEST_RECORD = 512 * 1024
LARGEST_RESULTS = 256 * 1024
_DIGEST_LENGTH = 12
_LONGEST_ERROR = 160
_MOST_REPORTS = 2 * MOST_OPEN


@dataclass(frozen=True)
class Wanted:
    input: Any
    digest: str
    size: int


@dataclass
class Decision:
    # New operations, and failed ones that run again, in order.
    start: list[str] = field(default_factory=list)
    dismiss: list[str] = field(default_factory=list)


def read_wanted(operation: str, wanted: Mapping[str, Any], model: TypeAdapter[Any]) -> dict[str, Wanted]:
    """Check the items and encode their inputs. Raises ValueError or TypeError with the cause."""
    if not isinstance(wanted, Mapping):
        raise TypeError(f"operate() takes a dict of inputs by item, not a {type(wanted).__name__}")
    if len(wanted) > MOST_WANTED:
        raise ValueError(f"{len(wanted)} items are wanted for {operation}, over the limit of {MOST_WANTED}")
    encoded = {}
    for item, value in wanted.items():
        _check_item(operation, item)
        plain = to_plain(model, value)
        size = len(orjson.dumps(plain))
        if size > LARGEST_INPUT:
            raise ValueError(f"the input of {operation} {item} is {size} bytes, over the limit of 64 KiB")
        encoded[item] = Wanted(plain, _digest(model, value), size)
    return encoded


def record_size(items: Mapping[str, object]) -> int:
    """The bytes that these items take in a ledger once they are done."""
    return sum(len(item.encode()) + _DIGEST_LENGTH + 6 for item in items)


def results_size(ledger: Ledger, items: Collection[str]) -> int:
    return len(orjson.dumps({item: one for item, one in ledger.results.items() if item in items}))


def forget_done(ledger: Ledger, item: str) -> None:
    ledger.done.pop(item, None)
    ledger.results.pop(item, None)


def take_report(ledger: Ledger, report: Report) -> None:
    """Reports can come twice or late. One about an earlier attempt on the item changes nothing."""
    entry = ledger.open.get(report.item)
    if entry is None:
        # An earlier workflow of this key started it.
        entry = ledger.open[report.item] = LedgerEntry(report.digest, report.token, "running", held=None)
        ledger.taken.pop(report.item, None)
        forget_done(ledger, report.item)
    elif entry.token != report.token:
        return
    error = one_line(report.error, _LONGEST_ERROR)
    if report.news in ("done", "gone"):
        del ledger.open[report.item]
        if report.news == "done":
            ledger.done[report.item] = report.digest
            ledger.keeps_records |= report.kept
            if report.result is not None:
                ledger.results[report.item] = report.result
    elif report.news in ("running", "stuck"):
        if entry.state != "failed":
            entry.state, entry.error = "running", error
    else:
        entry.state, entry.error = "failed", error or entry.error
        entry.terminated |= report.news == "terminated"
        # A closed workflow will never report that it has been cancelled, so the key must not wait for that.
        entry.dismissed &= not entry.terminated
        if report.news in ("retry", "withdrawn"):
            # A survey sees that a retry is waiting, but not what was chosen.
            entry.retry = report.news == "retry"
            entry.once = (report.once or entry.once) if entry.retry else ""
        entry.released |= report.news == "released"
        entry.needs_retry |= report.needs_retry
        entry.missing |= report.missing
        if entry.missing and report.news == "failed":
            # Only an open workflow reports this.
            entry.missing = entry.terminated = False
        if report.lost:
            # It is due with whichever input is wanted.
            entry.lost, entry.digest = True, ""


def forget_unwanted(ledger: Ledger, wanted: Mapping[str, Wanted]) -> None:
    """A done item that stops being wanted runs again when it is next wanted, even with the same input."""
    for item in ledger.done.keys() - wanted.keys():
        forget_done(ledger, item)
    ledger.taken = {item: attempt for item, attempt in ledger.taken.items() if item in wanted}


def decide(
    ledger: Ledger,
    wanted: Mapping[str, Wanted],
    now: float,
    *,
    limit: int,
    cancel_unwanted: bool,
    count_failed: bool,
    withheld: Collection[str] = (),
) -> Decision:
    def holds_a_place(entry: LedgerEntry) -> bool:
        return entry.state != "failed" or entry.dismissed or (count_failed and not entry.released)

    decision = Decision()
    for item, entry in ledger.open.items():
        # A failed item keeps its place while unwanted, since a half-done procedure often looks unwanted.
        is_over = (cancel_unwanted and not entry.needs_retry) or not (holds_a_place(entry) or entry.retry)
        if item not in wanted and is_over and not entry.dismissed:
            decision.dismiss.append(item)
    leaving = set(decision.dismiss)
    places = sum(map(holds_a_place, ledger.open.values()))
    running = sum(entry.state != "failed" for entry in ledger.open.values())
    opened = len(ledger.open)
    # Failed items go first: they may have left something half done.
    for item in (*ledger.open, *(item for item in wanted if item not in ledger.open)):
        if item in leaving or item in withheld or not _is_due(ledger, item, wanted.get(item)):
            continue
        if item in ledger.taken and ledger.taken[item][1] > now:
            continue
        is_new = item not in ledger.open
        needs_place = is_new or not holds_a_place(ledger.open[item])
        if running >= limit or (needs_place and places >= limit) or (is_new and opened >= MOST_OPEN):
            continue
        decision.start.append(item)
        running, places, opened = running + 1, places + needs_place, opened + is_new
    return decision


def states(ledger: Ledger, wanted: Mapping[str, Wanted]) -> OperationStates:
    lost = [item for item in wanted if item in ledger.open and ledger.open[item].lost]
    closed = [*lost, *(item for item in wanted if item not in ledger.open)]
    # The ledger's own order is lost at continue-as-new.
    opened = {item: ledger.open[item] for item in (*wanted, *sorted(ledger.open)) if item in ledger.open}
    opened = {item: entry for item, entry in opened.items() if item not in wanted or not entry.lost}
    done = [item for item in closed if not _is_due(ledger, item, wanted[item])]
    return OperationStates(
        running=[item for item, entry in opened.items() if entry.state != "failed"],
        waiting=[item for item in closed if _is_due(ledger, item, wanted[item])],
        done=done,
        failed={item: entry.error for item, entry in opened.items() if entry.state == "failed"},
        results={item: ledger.results[item] for item in done if item in ledger.results},
        stuck={item: one.error for item, one in opened.items() if one.state != "failed" and one.error},
        outdated=[
            item
            for item, entry in opened.items()
            if entry.state != "failed" and item in wanted and entry.digest not in ("", wanted[item].digest)
        ],
    )


def condition_of(states: OperationStates) -> tuple[bool, str, str]:
    """The status, reason and message of a condition that is true while operations are running."""
    under_way = {item: states.progress.get(item, "running") for item in states.running}
    for reason, items in (("Stuck", states.stuck), ("Failed", states.failed), ("Running", under_way)):
        if items:
            texts = [f"{item}: {text}" for item, text in items.items()]
            return bool(states.running), reason, first_and_count(texts, len(texts))
    if states.waiting:
        return False, "Waiting", first_and_count(states.waiting, len(states.waiting))
    return False, "Idle", ""


def receive(state: KeyState, report: Report) -> list[Cause]:
    """Keep a report for the next pass, and return the cause with which to wake the key."""
    reports = state.operations.reports
    # A report that is dropped here is made up for by the survey.
    if report not in reports and len(reports) < _MOST_REPORTS:
        reports.append(replace(report, error=one_line(report.error, _LONGEST_ERROR)))
    return [Cause("operation", one_line(f"{report.operation} {report.item}: {report.news}", 200))]


def faults_of(entries: list[tuple[str, str, LedgerEntry]]) -> Effects:
    """Failed and stuck operations show as faults of their key, which `longwatch get` lists as stalled."""
    faults = [
        Fault(
            f"{name} {item}", "OperationFailed" if entry.state == "failed" else "OperationStuck", entry.error
        )
        for name, item, entry in entries
        if entry.error and not entry.lost
    ]
    return Effects(faults=faults, fault_ids=[fault.object for fault in faults[:FAULTS_NAMED]])


def _is_due(ledger: Ledger, item: str, wanted: Wanted | None) -> bool:
    entry = ledger.open.get(item)
    if entry is None:
        return wanted is not None and ledger.done.get(item) != wanted.digest
    has_changed = wanted is not None and wanted.digest != entry.digest and not entry.needs_retry
    return entry.state == "failed" and not entry.dismissed and (entry.retry or has_changed)


def _check_item(operation: str, item: object) -> None:
    try:
        if not isinstance(item, str):
            raise InvalidKey(repr(item), "it is not a string")
        check_key(item)
    except InvalidKey as error:
        raise ValueError(str(error).replace("invalid key", f"invalid item of {operation}", 1)) from None


def _digest(model: TypeAdapter[Any], value: Any) -> str:
    """The same in every process, and after a release adds a field with a default to the input."""
    content = model.dump_python(value, by_alias=False, exclude_defaults=True, warnings=False)
    return hashlib.sha256(_canonical(content)).hexdigest()[:_DIGEST_LENGTH]


def _canonical(content: Any) -> bytes:
    def plain(other: Any) -> Any:
        if isinstance(other, set | frozenset):
            return sorted(_canonical(member).decode() for member in other)
        return to_jsonable_python(other)

    return orjson.dumps(content, default=plain, option=orjson.OPT_SORT_KEYS | orjson.OPT_NON_STR_KEYS)
