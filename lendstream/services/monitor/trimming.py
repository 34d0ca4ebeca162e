"""Keeps the store under its limit: one half for the latest people, the other for a sample of all that came before."""

from lendstream.services.monitor.store import EVENT_TABLES, MonitorStore

DEFAULT_MAX_ROWS = 2_000_000
# No real applicant comes near this share of the store, and a bot must not crowd the sample out.
_BOT_SHARE = 0.01
_LEAST_BOT_ROWS = 500


def count_rows(store: MonitorStore) -> int:
    return sum(store.value(f"SELECT count(*) FROM {name}") for name in EVENT_TABLES)


def drop_expired(store: MonitorStore) -> int:
    """Returns how many rows went."""
    return _drop(store, f"SELECT person FROM people WHERE last_ms < {store.kept_from_ms}")


def trim(store: MonitorStore, rows: int, max_rows: int) -> int:
    """Drops whole people, so that no loan loses part of its outcomes. Returns how many rows are left."""
    most = max(_LEAST_BOT_ROWS, int(max_rows * _BOT_SHARE))
    bots = (f"SELECT person FROM {name} GROUP BY person HAVING count(*) > {most}" for name in EVENT_TABLES)
    rows -= _drop(store, " UNION ".join(bots))
    while rows > 0.85 * max_rows:
        others = f"people WHERE NOT {store.sampled}"
        other_count = store.value(f"SELECT count(*) FROM {others}")
        if 2 * other_count < store.value("SELECT count(*) FROM people"):
            # It never rises again: those who would join the sample have lost their earlier rows.
            store.facts.sample_limit = store.facts.sample_limit * 3 // 4
            continue
        cut_ms = store.value(f"SELECT last_ms FROM {others} ORDER BY last_ms LIMIT 1 OFFSET ?", other_count // 3)
        store.facts.whole_after_ms = max(store.facts.whole_after_ms, cut_ms)
        rows -= _drop(store, f"SELECT person FROM {others} AND last_ms <= {cut_ms}")
    return rows


def _drop(store: MonitorStore, people_query: str) -> int:
    people = store.database.execute(people_query).fetchall()
    store.database.executemany("DELETE FROM people WHERE person = ?", people)
    return sum(
        store.database.executemany(f"DELETE FROM {name} WHERE person = ?", people).rowcount for name in EVENT_TABLES
    )
