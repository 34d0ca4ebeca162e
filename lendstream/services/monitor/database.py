"""The monitor's SQLite file. It holds rows and no totals, so a message that is read twice counts once."""

import hashlib
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from importlib.resources import files
from operator import attrgetter, itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import polars as pl

from lendstream._util.dirlock import lock_folder
from lendstream.errors import UserError, check_format
from lendstream.events.decoding import Event
from lendstream.events.outputs import MAX_JOURNEY_STEPS
from lendstream.times import DAY_MS, NEVER, format_time, now_ms

FORMAT = 2
FILE = "monitor.sqlite"
# Each starts with the columns `person` and `time`.
EVENT_TABLES = ("applications", "outcomes", "credit_scores", "dropoff_scores", "journeys", "interventions")
EVERYONE = 2**62
# In a query that groups `dropoff_scores` by journey, this makes SQLite take the other columns from the last step.
LAST_STEP = f"max(time * {MAX_JOURNEY_STEPS} + step)"
# How long a person's rows are kept after their last event: long enough for two years of cohorts.
KEEP_MS = 760 * DAY_MS
# A journey with more different actions than this keeps the earliest.
_MOST_ACTIONS = 200
_KEEP_REACHED = "UPDATE journeys SET reached = (SELECT json_group_object(key, value) FROM json_each(reached) WHERE {})"
# By the format that each one upgrades.
_MIGRATIONS = {
    1: "ALTER TABLE credit_scores ADD revision INTEGER NOT NULL DEFAULT 1;"
    "ALTER TABLE credit_scores ADD input_issues TEXT NOT NULL DEFAULT '[]';"
    "ALTER TABLE outcomes ADD decided_by TEXT; ALTER TABLE outcomes ADD reason TEXT;"
    "ALTER TABLE applications ADD fields TEXT;"
    "ALTER TABLE credit_scores ADD points REAL; ALTER TABLE credit_scores ADD terms TEXT;"
    "ALTER TABLE credit_scores ADD default_target TEXT; ALTER TABLE outcomes ADD days_past_due REAL;"
    "ALTER TABLE interventions ADD delivery TEXT; ALTER TABLE interventions ADD delivery_reason TEXT;"
    "ALTER TABLE interventions ADD delivery_time INTEGER;"
    "CREATE INDEX referrals ON credit_scores (person) WHERE decision = 'refer';"
    "CREATE INDEX interventions_to_send ON interventions (id) WHERE status = 'send';"
    "CREATE TABLE erased_totals (figure TEXT, day_ms INTEGER, key TEXT, count REAL NOT NULL, "
    "PRIMARY KEY (figure, day_ms, key)) WITHOUT ROWID;"
    "CREATE TABLE erased_pools (figure TEXT PRIMARY KEY, pool BLOB NOT NULL);"
    "CREATE TABLE journeys (person INTEGER, time INTEGER, application_id TEXT, event_id TEXT, action TEXT, "
    "reached TEXT, UNIQUE (person, application_id));"
    "INSERT INTO facts VALUES ('salt', hex(randomblob(16)));"
    "UPDATE erased SET person = salted(person, (SELECT value FROM facts WHERE name = 'salt'));"
    "INSERT OR REPLACE INTO facts SELECT 'needs_scrub', 1 FROM erased LIMIT 1;"
}

# The next offset to read, by topic (without its prefix) and partition.
Positions = Mapping[tuple[str, int], int]
# Activity, by person and application.
Actions = Mapping[tuple[int, str], Sequence[Event]]


class Row(NamedTuple):
    """A row of one of the `EVENT_TABLES`. `cells` are its other columns, in the order of schema.sql."""

    person: int
    time_ms: int
    cells: tuple[Any, ...]


class Delivery(NamedTuple):
    """What a receipt says of an intervention."""

    status: str
    reason: str | None
    time_ms: int
    intervention_id: str


def person_of(applicant_id: str) -> int:
    """A hash of the id. It is spread evenly below `EVERYONE`, so those under any limit are a fair sample."""
    return int.from_bytes(hashlib.blake2b(applicant_id.encode(), digest_size=8).digest()) >> 2


def _salted(person: int, salt: str) -> int:
    return person_of(f"{salt}{person}")


class Facts(msgspec.Struct):
    """What the store knows about its own rows."""

    # For the hashes of erased people.
    salt: str
    # The topics that filled the store.
    origin: str = ""
    # The latest event time seen, and the time before which every outcome has been read.
    clock_ms: int = -NEVER
    watched_until_ms: int = -NEVER
    # Whether any input came from a replay that is scored, and whether any came live.
    has_replayed: int = 0
    has_live: int = 0
    # No earlier row is kept, since Kafka deleted messages unread that may have asked for its erasure.
    erasures_from_ms: int = -NEVER
    # Earlier applications may have had outcomes that Kafka deleted unread.
    watched_from_ms: int = -NEVER
    # The store holds all rows of the people below this limit, and everyone's rows after this time.
    sample_limit: int = EVERYONE
    whole_after_ms: int = -NEVER
    # Erased rows may linger in the file's unused space.
    needs_scrub: int = 0


class MonitorStore:
    """Opens the file, and creates or upgrades it if need be. For one process, and one thread at a time."""

    def __init__(self, folder: Path, keep_ms: int = KEEP_MS) -> None:
        self.folder = folder
        self.keep_ms = keep_ms
        with ExitStack() as stack:
            stack.enter_context(lock_folder(folder, Path("monitor.lock"), "monitor"))
            (folder / FILE).touch(mode=0o600)
            self.database = stack.enter_context(_connected(folder, "rw"))
            self.database.executescript(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA cache_size = -65536;"
                "PRAGMA wal_autocheckpoint = 16384; PRAGMA journal_size_limit = 67108864;"
            )
            if not self.value("PRAGMA user_version"):
                schema = files(__package__).joinpath("schema.sql").read_text(encoding="utf-8")
                self.database.executescript(f"BEGIN; {schema} PRAGMA user_version = {FORMAT}; COMMIT;")
            self.database.create_function("salted", 2, _salted)
            for old in range(self.value("PRAGMA user_version"), FORMAT):
                self.database.executescript(f"BEGIN; {_MIGRATIONS[old]} PRAGMA user_version = {old + 1}; COMMIT;")
            self.facts = Facts(**dict(self.database.execute("SELECT name, value FROM facts")))
            self.close = stack.pop_all().close

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Saves the block's writes together with `facts`."""
        with self.database:
            yield
            facts = msgspec.structs.asdict(self.facts).items()
            self.database.executemany("INSERT OR REPLACE INTO facts VALUES (?, ?)", facts)

    def value(self, query: str, *parameters: object) -> Any:
        row = self.database.execute(query, parameters).fetchone()
        return row[0] if row else None

    def table(self, columns: Mapping[str, type], source: str, *parameters: object) -> pl.DataFrame:
        rows = self.database.execute(f"SELECT {', '.join(columns)} FROM {source}", parameters).fetchall()
        return pl.DataFrame(rows, schema=dict(columns), orient="row")

    @property
    def kept_from_ms(self) -> int:
        """No row after this time has expired.

        Earlier rows are left out of every figure. Those that remain belong to people who were active for longer,
        such as borrowers, so they are no fair sample.
        """
        return max(self.facts.erasures_from_ms, self.facts.watched_until_ms - self.keep_ms)

    @property
    def now_ms(self) -> int:
        """The present, from which waits are counted. In a replay, it is the time that the replay has reached."""
        return self.facts.clock_ms if self.facts.has_replayed and not self.facts.has_live else now_ms()

    @property
    def sampled(self) -> str:
        """The SQL condition for people whose rows are never trimmed."""
        return f"person < {self.facts.sample_limit}"

    @property
    def fair(self) -> str:
        """The SQL condition for rows that were not kept because of what the person did later."""
        return f"(time >= {self.kept_from_ms} AND ({self.sampled} OR time > {self.facts.whole_after_ms}))"

    def positions(self) -> Positions:
        return {(topic, number): offset for topic, number, offset in self.database.execute("SELECT * FROM positions")}

    def move(self, positions: Positions) -> None:
        rows = [(*partition, offset) for partition, offset in positions.items()]
        self.database.executemany("INSERT OR REPLACE INTO positions VALUES (?, ?, ?)", rows)

    def insert(self, tables: Mapping[str, Sequence[Row]], actions: Actions, people: Mapping[str, int]) -> int:
        """Leaves out repeats and what was erased, and returns how many rows are new. `people` gives each id's hash."""
        query = "SELECT value, until_ms FROM json_each(?) CROSS JOIN erased ON person = salted(value, ?)"
        hashes = msgspec.json.encode(list(people.values())).decode()
        erased = dict(self.database.execute(query, [hashes, self.facts.salt]))
        last_ms: dict[int, int] = {}
        kept_actions = {}
        for (person, application_id), events in actions.items():
            after_ms = max(erased.get(person, -NEVER), self.facts.erasures_from_ms - 1)
            if kept := [event for event in events if event.time > after_ms]:
                kept_actions[person, application_id] = kept
                last_ms[person] = max(last_ms.get(person, -NEVER), *map(attrgetter("time"), kept))
        added = self._add_actions(kept_actions)
        for name, offered in tables.items():
            rows = []
            for person, time_ms, cells in offered:
                if time_ms > erased.get(person, -NEVER) and time_ms >= self.facts.erasures_from_ms:
                    rows.append((person, time_ms, *cells))
                    if time_ms > last_ms.get(person, -NEVER):
                        last_ms[person] = time_ms
            if rows:
                places = ", ".join("?" * len(rows[0]))
                added += self.database.executemany(f"INSERT OR IGNORE INTO {name} VALUES ({places})", rows).rowcount
        self.database.executemany(
            "INSERT INTO people VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET last_ms = max(last_ms, excluded.last_ms)",
            [(person, last_ms[person], applicant_id) for applicant_id, person in people.items() if person in last_ms],
        )
        return added

    def _add_actions(self, actions: Actions) -> int:
        """Merges them into their journeys' rows, and returns how many of those are new."""
        query = "SELECT time, event_id, action, reached FROM journeys WHERE person = ? AND application_id = ?"
        rows, added = [], 0
        for journey, events in actions.items():
            stored = self.database.execute(query, journey).fetchone()
            added += not stored
            reached = msgspec.json.decode(stored[-1]) if stored else {}
            for event in events:
                if event.time < reached.get(event.action, NEVER):
                    reached[event.action] = event.time
            if len(reached) > _MOST_ACTIONS:
                reached = dict(sorted(reached.items(), key=itemgetter(1, 0))[:_MOST_ACTIONS])
            last = max(map(attrgetter("time", "event_id", "action"), events))
            rows.append(
                (*journey, *(max(last, stored[:-1]) if stored else last), msgspec.json.encode(reached).decode())
            )
        self.database.executemany(
            "INSERT INTO journeys (person, application_id, time, event_id, action, reached) VALUES (?, ?, ?, ?, ?, ?) "
            "ON CONFLICT DO UPDATE SET time = ?3, event_id = ?4, action = ?5, reached = ?6",
            rows,
        )
        return added

    def note_deliveries(self, deliveries: Sequence[Delivery]) -> None:
        """The latest receipt stands. One whose intervention is not in the store is dropped."""
        self.database.executemany(
            "UPDATE interventions SET delivery = ?1, delivery_reason = ?2, delivery_time = ?3 "
            "WHERE id = ?4 AND status = 'send' AND coalesce(delivery_time, ?3) <= ?3",
            deliveries,
        )

    def erase(self, applicant_id: str, until_ms: int) -> int:
        """Returns how many rows went. A salted hash and the time stay, so that no replay brings them back."""
        person = person_of(applicant_id)
        request = person, until_ms
        self.database.execute(
            "INSERT INTO erased VALUES (?, ?) ON CONFLICT DO UPDATE SET until_ms = max(until_ms, excluded.until_ms)",
            [_salted(person, self.facts.salt), until_ms],
        )
        self.database.execute("DELETE FROM people WHERE person = ? AND last_ms <= ?", request)
        self.database.execute(f"{_KEEP_REACHED.format('value > ?2')} WHERE person = ?1", request)
        self.facts.needs_scrub = True
        deletions = (f"DELETE FROM {name} WHERE person = ? AND time <= ?" for name in EVENT_TABLES)
        return sum(self.database.execute(deletion, request).rowcount for deletion in deletions)

    def erase_everyone_before(self, time_ms: int) -> int:
        """Returns how many rows went."""
        self.facts.erasures_from_ms = max(self.facts.erasures_from_ms, time_ms)
        self.facts.needs_scrub = True
        self.database.execute("DELETE FROM people WHERE last_ms < ?", [time_ms])
        self.database.execute(_KEEP_REACHED.format("value >= ?"), [time_ms])
        return sum(
            self.database.execute(f"DELETE FROM {name} WHERE time < ?", [time_ms]).rowcount for name in EVENT_TABLES
        )

    def scrub(self) -> None:
        """Rewrites the file and empties its log, so that no byte of an erased row is left."""
        self.database.execute("VACUUM")
        blocked_by_reader = self.value("PRAGMA wal_checkpoint(TRUNCATE)")
        with self.transaction():
            self.facts.needs_scrub = blocked_by_reader

    def size_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.folder.glob(f"{FILE}*"))


def export_person(data_dir: Path, applicant_id: str) -> dict[str, list[dict[str, Any]]]:
    """Every row that the monitor holds on one person, by table and fit for JSON. The monitor may be running."""
    if not (data_dir / FILE).is_file():
        raise UserError(f"{data_dir} has no {FILE}. Name the --data-dir of `lendstream monitor`.")
    with reading(data_dir) as database:
        return {
            name: [
                {column: _readable(column, value) for column, value in dict(row).items() if column not in _INTERNAL}
                for row in database.execute(
                    f"SELECT * FROM {name} WHERE person = ? ORDER BY time", [person_of(applicant_id)]
                )
            ]
            for name in EVENT_TABLES
        }


_INTERNAL = ("person", "picked")


def _readable(column: str, value: Any) -> Any:
    if value is None:
        return None
    if column in ("time", "delivery_time"):
        return format_time(value)
    if column == "reached":
        return {action: format_time(time_ms) for action, time_ms in msgspec.json.decode(value).items()}
    if column in ("reasons", "input_issues", "fields", "terms"):
        return msgspec.json.decode(value)
    return list(value) if isinstance(value, bytes) else value


@contextmanager
def reading(folder: Path) -> Iterator[sqlite3.Connection]:
    """A read-only snapshot of the store, for any thread or process. Its rows are read by name."""
    with _connected(folder, "ro") as database:
        database.row_factory = sqlite3.Row
        database.execute("BEGIN")
        yield database


@contextmanager
def _connected(folder: Path, mode: str) -> Iterator[sqlite3.Connection]:
    path = folder / FILE
    with closing(
        sqlite3.connect(f"{path.resolve().as_uri()}?mode={mode}", uri=True, check_same_thread=False)
    ) as opened:
        try:
            (found,) = opened.execute("PRAGMA user_version").fetchone()
        except sqlite3.DatabaseError as error:
            raise UserError(f"{path} cannot be read ({error}). Name an empty --data-dir to start afresh.") from None
        check_format(path, found, FORMAT)
        yield opened
