"""Reads a column of times as epoch milliseconds, and refuses what could mean two moments."""

import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache, cached_property
from typing import get_args

import polars as pl

from lendstream.errors import UserError
from lendstream.events.inputs import EARLIEST_MS, EPOCH_SECONDS, LATEST_MS, MAX_AHEAD_MS
from lendstream.events.values import NO_VALUE
from lendstream.history.columns import is_word
from lendstream.history.mapping.field_sources import TimeSource, Unit
from lendstream.history.mapping.loading import Table, cell
from lendstream.history.mapping.schema import DateOrder
from lendstream.history.scan_stats import EARLY_UNTIL_MS, counts_from_zero, surely_early
from lendstream.times import DAY_MS, HOUR_MS, MINUTE_MS, NEVER, SECOND_MS, format_time, now_ms, to_ms

# Raises for the first of the marked rows, given what was expected and what to do.
Refuse = Callable[[pl.Series, str, str], None]

_UNITS_MS = {"milliseconds": 1, "seconds": SECOND_MS, "minutes": MINUTE_MS, "hours": HOUR_MS, "days": DAY_MS}
# The formats that are a count, with the milliseconds in one.
_COUNT_MS = {"epoch_s": SECOND_MS, "epoch_ms": 1, "epoch_us": 1e-3, "epoch_ns": 1e-6, "excel": DAY_MS}
# Every zone's offset is a multiple of this.
_ZONE_STEP_MS = 15 * MINUTE_MS
_EXCEL_START_MS = -25_569 * DAY_MS
_ISO = {
    r"^\d{4}-\d\d-\d\d[T ]\d\d:\d\d:[0-5]\d(\.\d+)?(Z|[+-]\d\d:\d\d)$": "%+",
    r"^\d{4}-\d\d-\d\d \d\d:\d\d:[0-5]\d(\.\d+)?$": "%Y-%m-%d %H:%M:%S%.f",
    r"^\d{4}-\d\d-\d\dT\d\d:\d\d:[0-5]\d(\.\d+)?$": "%Y-%m-%dT%H:%M:%S%.f",
    r"^\d{4}-\d\d-\d\d$": "%Y-%m-%d",
    r"^1\d{12}$": "epoch_ms",
    r"^1\d{15}$": "epoch_us",
    r"^1\d{18}$": "epoch_ns",
    r"^1[0-8]\d{8}(\.\d+)?$": "epoch_s",
}
_CLOCK = (
    r"(?i)[T\s,]+(?<hour>[01]?[0-9]|2[0-3]):(?<minute>[0-5][0-9])(?::(?<second>[0-5][0-9])(?:[.,](?<fraction>[0-9]+))?)?"
    r"\s*(?:(?<half>[ap])\.?m\.?)?\s*(?<utc>Z|UTC|GMT)?"
    r"(?:(?<sign>[+-])(?<zone_hour>[01]?[0-9]):?(?<zone_minute>[0-5][0-9])?)?$"
)
# Over words joined by single spaces, with month names cut to three letters.
_CERTAIN = ("%Y %m %d", "%d %b %Y", "%b %d %Y", "%Y %b %d", "%Y %m", "%m %Y", "%b %Y")
_BY_ORDER: dict[DateOrder, tuple[str, ...]] = {
    "dmy": ("%d %m %Y", "%d %m %y", "%d %b %y"),
    "mdy": ("%m %d %Y", "%m %d %y", "%b %d %y"),
    "ymd": ("%y %m %d",),
}
_MONTHS = "january february march april may june july august september october november december"
_SHORT = {name: name[:3] for name in [*_MONTHS.split(), "sept"]}
_FILLER = re.compile(r"(mon|tues?|wed(nes)?|thu(rs)?|fri|sat(ur)?|sun)(day)?|st|nd|rd|th|of|at|[年月日]")
DATE_ORDERS: tuple[DateOrder, ...] = get_args(DateOrder)
_WALL, _OFFSET = pl.col("wall_ms"), pl.col("offset_ms")
_ZONE_HOUR, _ZONE_MINUTE = (pl.col(name).cast(pl.Int64).fill_null(0) for name in ("zone_hour", "zone_minute"))
_ZONE_MS = (_ZONE_HOUR * HOUR_MS + _ZONE_MINUTE * MINUTE_MS) * pl.when(pl.col("sign") == "-").then(-1).otherwise(1)


class TimeReader:
    """Reads the times of one section, and notes whether they are only dates."""

    def __init__(self, table: Table, source: TimeSource) -> None:
        self._table, self._source = table, source
        self._settings = table.settings_for(source.column[0]) if source.column else table.settings
        self.text, self.given_text = _texts(source.value, tuple(source.column))
        self._row_count = 0
        # For each hour of the day, the rows that fall exactly on it.
        self._on_hours: Counter[int] = Counter()
        self._has_bare_dates = False

    @property
    def dated_by_day(self) -> bool:
        """Whether the midnights that were read stand for a whole day. Databases and spreadsheets write dates so."""
        midnights = self._on_hours[0]
        rival = max(self._on_hours[hour] for hour in range(1, 24))
        return self._has_bare_dates or midnights == self._row_count or midnights >= 3 + 3 * rival

    def read(self, text: pl.Series, shifts: list[tuple[pl.Series, Unit]], refuse: Refuse) -> pl.DataFrame:
        """Gives `time`, and for a time at midnight `until_ms`, the last moment of the day or month that it names.

        Days and months are added on the wall clock, and shorter units to the moment itself.
        """
        parts = self._parse(text)
        self._check_unit(text, parts["wall_ms"], refuse)
        refuse(
            parts["wall_ms"].eq_missing(None),
            "a date or a time",
            'Mend it, set `date_order`, or give its spelling, as in time = { column = "date", format = "%y%m%d" }. '
            'Numbers take the format "epoch_s", "epoch_ms", "epoch_us", "epoch_ns" or "excel".',
        )
        _check_range(parts["wall_ms"], LATEST_MS, refuse)
        for amount, unit in shifts:
            refuse(amount.abs() * _UNITS_MS.get(unit, 31 * DAY_MS) > 10**14, "a time after `plus`", "Check `unit`.")
            if unit == "months":
                refuse(amount % 1 != 0, "whole months to add", 'Use unit = "days".')
                later = _WALL.cast(pl.Datetime("ms")).dt.offset_by(pl.format("{}mo", amount.cast(pl.Int64)))
                parts = parts.with_columns(later.dt.epoch("ms"))
            elif unit == "days":
                parts = parts.with_columns(_WALL + (amount * DAY_MS).round().cast(pl.Int64))
        time_ms = self._in_utc(parts, refuse)
        for amount, unit in shifts:
            if unit not in ("days", "months"):
                time_ms += (amount * _UNITS_MS[unit]).round().cast(pl.Int64)
        _check_range(time_ms, now_ms() + MAX_AHEAD_MS, refuse)
        if any(unit not in ("days", "months") for _, unit in shifts):
            return time_ms.to_frame("time")
        return time_ms.to_frame("time").hstack([self._period_ends(text, parts).alias("until_ms")])

    def _check_unit(self, text: pl.Series, wall_ms: pl.Series, refuse: Refuse) -> None:
        """Refuses epoch times that are in another unit than `format` says."""
        spelling = self._source.format or ""
        if not spelling.startswith("epoch_"):
            return
        wrong = wall_ms > LATEST_MS
        # A smaller unit puts today in early 1970, but so does data that counts from zero.
        if (early := wall_ms.is_between(EPOCH_SECONDS[0], EPOCH_SECONDS[-1])).any() and not self._counts_from_zero:
            wrong |= early
        for count in pl.select(_counts(pl.lit(text.filter(wrong).head(1)), 1)).to_series():
            for other, step_ms in _COUNT_MS.items():
                if other != "excel" and count is not None and EARLY_UNTIL_MS <= count * step_ms <= now_ms():
                    refuse(wrong, f"a time in {spelling}", f'It looks like {other}: set format = "{other}".')

    @cached_property
    def _counts_from_zero(self) -> bool:
        if self._settings.origin:
            return False
        time_ms = _counts(self.text, _COUNT_MS[self._source.format or ""])
        seconds = time_ms.is_between(EPOCH_SECONDS[0], EPOCH_SECONDS[-1])
        counts = self._table.rows.with_columns(early=surely_early(time_ms), seconds=seconds)
        return counts_from_zero(*counts.select(pl.sum("early", "seconds")).collect().row(0))

    def _period_ends(self, text: pl.Series, parts: pl.DataFrame) -> pl.Series:
        no_ends = pl.Series(dtype=pl.Int64).clear(len(parts))
        if not self._table.paths and not (parts["wall_ms"] % _ZONE_STEP_MS == 0).any():
            return no_ends
        parts = _on_written_clock(text, parts)
        wall_ms = parts["wall_ms"]
        self._row_count += len(parts)
        self._on_hours.update(dict((wall_ms.filter(wall_ms % HOUR_MS == 0) % DAY_MS // HOUR_MS).value_counts().rows()))
        midnight = wall_ms % DAY_MS == 0
        if not self._table.paths and midnight.any():
            # Live, no other rows can show that a written midnight stands for its day.
            midnight &= ~text.str.contains(":|[0-9]{9}")
        if not midnight.any():
            return no_ends
        dates = text.filter(midnight).unique()
        # A workbook gives a bare date for any time at midnight.
        self._has_bare_dates |= not self._table.typed and not dates.str.contains(":|[0-9]{9}").all()
        length = text.replace_strict({date: self._period(date) for date in dates}, default=None, return_dtype=pl.String)
        next_ms = _WALL.cast(pl.Datetime("ms")).dt.offset_by(pl.lit(length)).dt.epoch("ms")
        zone = self._settings.time_zone
        # Where the clocks skip midnight, the next day starts at one.
        local_ms = [_local(next_ms + skip_ms, zone, "later") for skip_ms in (0, HOUR_MS)]
        return parts.select(pl.when(midnight).then(pl.coalesce(next_ms - _OFFSET, *local_ms) - 1)).to_series()

    def _period(self, date: str) -> str:
        """How long the period is that a date names, as Polars spells it."""
        spelling = self._source.format or ""
        if "%" in spelling and not re.search("%-?[dejFDvxcs+]", spelling):
            return "1mo" if re.search("%-?[mbBh]", spelling) else "1y"
        return "1mo" if not spelling and len(_words(date).split()) == 2 else "1d"

    def _parse(self, text: pl.Series) -> pl.DataFrame:
        """The time on the wall clock, and that clock's offset from UTC where the text gives it."""
        table, column = text.to_frame("text"), pl.col("text")
        spelling = self._source.format or next(
            (
                spelling
                for shape, spelling in _ISO.items()
                if re.match(shape, text[0] or "") and text.str.contains(shape).all()
            ),
            None,
        )
        if spelling is None:
            parts = self._parse_freely(table)
            for shape, counted in _ISO.items():
                if counted in _COUNT_MS and (fits := text.str.contains(shape)).any():
                    wall = _counts(pl.lit(text), _COUNT_MS[counted]).round().cast(pl.Int64, strict=False)
                    parts = parts.select(
                        wall_ms=pl.when(fits).then(wall).otherwise(_WALL),
                        offset_ms=pl.when(fits).then(0).otherwise(_OFFSET),
                    )
            return parts
        if spelling in _COUNT_MS:
            zoned = spelling != "excel"
            wall = _counts(column, _COUNT_MS[spelling]) + (0 if zoned else _EXCEL_START_MS)
            # A count too large for any time is left for the range check to refuse.
            wall = wall.round().clip(-NEVER, NEVER).cast(pl.Int64, strict=False)
        else:
            wall = column.str.to_datetime(spelling, time_unit="ms", strict=False, cache=False).dt.epoch("ms")
            zoned = any(code in spelling for code in ("%+", "%z", "%:z", "%#z"))
        try:
            return table.select(wall_ms=wall, offset_ms=pl.lit(0 if zoned else None, pl.Int64))
        except pl.exceptions.PolarsError as error:
            raise UserError(f"The time format {spelling!r} cannot be used: {str(error).splitlines()[0]}") from None

    def _parse_freely(self, table: pl.DataFrame) -> pl.DataFrame:
        def whole(name: str) -> pl.Expr:
            return pl.col(name).cast(pl.Int64).fill_null(0)

        half = pl.col("half").str.to_lowercase()
        hour = (
            pl.when(half.is_null())
            .then(whole("hour"))
            .when(whole("hour") <= 12)
            .then(whole("hour") % 12 + 12 * (half == "p"))
        )
        fraction_ms = pl.col("fraction").str.pad_end(3, "0").str.head(3).cast(pl.Int64).fill_null(0)
        day_ms = date_part(pl.col("text")).replace_strict(self._days, default=None, return_dtype=pl.Int64)
        return table.with_columns(pl.col("text").str.extract_groups(_CLOCK).struct.unnest()).select(
            wall_ms=day_ms + hour * HOUR_MS + whole("minute") * MINUTE_MS + whole("second") * SECOND_MS + fraction_ms,
            offset_ms=pl.when(pl.coalesce("sign", "utc").is_not_null()).then(_ZONE_MS),
        )

    @cached_property
    def _days(self) -> dict[str, int | None]:
        """Every date of the whole column, in the order of day and month that reads the most of them."""
        rows = self._table.rows.with_columns(date=date_part(self.text))
        # More than any real span of days: such a column holds something else, and is refused at its first row.
        dates = rows.select("date").drop_nulls().unique(maintain_order=True).head(100_000).collect()["date"]
        stated = self._settings.date_order
        readings = [{date: read_date(date, order) for date in dates} for order in ([stated] if stated else DATE_ORDERS)]
        if self._settings.origin:
            # A message must mean the same beside any others, so only a date with one reading is read.
            meanings = {date: {reading[date] for reading in readings} - {None} for date in dates}
            return {date: found.pop() if len(found) == 1 else None for date, found in meanings.items()}
        misses = [list(reading.values()).count(None) for reading in readings]
        best, *rivals = (reading for reading, count in zip(readings, misses, strict=True) if count == min(misses))
        for date, day_ms in best.items():
            for other_ms in (rival[date] for rival in rivals):
                if day_ms is not None and other_ms is not None and day_ms != other_ms:
                    raise self._table.error(
                        rows.filter(pl.col("date") == date).head(1).collect(),
                        self._source.column,
                        f"{date!r} could be {format_time(day_ms)[:10]} or {format_time(other_ms)[:10]}. "
                        'Set `date_order` to "dmy" (day first), "mdy" (month first) or "ymd".',
                    )
        return best

    def _in_utc(self, parts: pl.DataFrame, refuse: Refuse) -> pl.Series:
        if not parts["offset_ms"].has_nulls():
            return parts["wall_ms"] - parts["offset_ms"]
        zoneless = parts["offset_ms"].is_null()
        zone, choice = self._settings.time_zone, self._settings.clock_change
        if zone is None:
            refuse(zoneless, "a time with a zone", 'Set `time_zone`, such as "UTC" or "Europe/Prague", in the mapping.')

        time_ms = parts.select(pl.coalesce(_WALL - _OFFSET, _local(_WALL, zone, choice))).to_series()
        if choice and time_ms.has_nulls():
            time_ms = time_ms.fill_null(
                parts.select(_local(_WALL + (HOUR_MS if choice == "later" else -HOUR_MS), zone, choice)).to_series()
            )
        refuse(
            time_ms.is_null(),
            f"a time that the clocks of {zone} showed exactly once",
            'They changed then. Set `clock_change` to "earlier" or "later", or check `time_zone`.',
        )
        return time_ms


@cache
def _texts(constant: str | None, columns: tuple[str, ...]) -> tuple[pl.Expr, pl.Expr]:
    """A time's text, and the same with null for a word such as NA."""
    text = pl.lit(constant) if constant else pl.concat_str(map(cell, columns), separator=" ")
    return text, pl.when(~is_word(text, NO_VALUE)).then(text)


def _on_written_clock(text: pl.Series, parts: pl.DataFrame) -> pl.DataFrame:
    """Polars gives a time with an offset in UTC. This puts those that may be a midnight back on their own clock."""
    converted = (_OFFSET == 0) & (_WALL % _ZONE_STEP_MS == 0)
    table = parts.with_columns(pl.when(converted).then(text).str.extract_groups(_CLOCK).struct.unnest())
    return table.select(_WALL + _ZONE_MS, _OFFSET + _ZONE_MS)


def _counts(text: pl.Expr, step_ms: float) -> pl.Expr:
    return text.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False) * step_ms


def _local(wall_ms: pl.Expr, zone: str | None, choice: str | None) -> pl.Expr:
    """The moment at which the zone's clocks showed that time, or null if they skipped it."""
    repeated = {None: "null", "earlier": "earliest", "later": "latest"}[choice]
    moment = wall_ms.cast(pl.Datetime("ms")).dt.replace_time_zone(zone, ambiguous=pl.lit(repeated), non_existent="null")
    return moment.dt.epoch("ms")


def _check_range(time_ms: pl.Series, latest_ms: int, refuse: Refuse) -> None:
    outside = ~time_ms.is_between(EARLIEST_MS, latest_ms)
    refuse(outside, "a time between 1900 and now", "Mend it, or check `format`, `date_order` and `time_zone`.")


def date_part(text: pl.Expr) -> pl.Expr:
    return text.str.replace(_CLOCK, "")


def read_date(text: str, order: DateOrder) -> int | None:
    """The day's start in epoch milliseconds, as if in UTC. A month stands for its first day."""
    words = _words(text)
    for spelling in (*_CERTAIN, *_BY_ORDER[order]):
        with suppress(ValueError):
            return to_ms(datetime.strptime(words, spelling).replace(tzinfo=UTC))
    return None


def _words(date: str) -> str:
    words = [_SHORT.get(word, word) for word in re.findall(r"[0-9]+|[^\W0-9]+", date.lower())]
    spelt = " ".join(word for word in words if not _FILLER.fullmatch(word))
    return f"{spelt[:4]} {spelt[4:6]} {spelt[6:]}" if re.fullmatch(r"(19|20)[0-9]{6}", spelt) else spelt
