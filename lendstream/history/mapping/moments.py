"""Reads a column of times as epoch milliseconds, and refuses what could mean two moments."""

from collections.abc import Callable
from functools import cached_property

import polars as pl

from lendstream.errors import UserError
from lendstream.events.inputs import EARLIEST_MS, LATEST_MS, MAX_AHEAD_MS
from lendstream.history.mapping.dates import DATE_ORDERS, read_date
from lendstream.history.mapping.fields import TimeSource, Unit
from lendstream.history.mapping.tables import Table, cell
from lendstream.times import DAY_MS, HOUR_MS, MINUTE_MS, SECOND_MS, format_time, now_ms

# Raises for the first of the marked rows, given what was expected and what to do.
Refuse = Callable[[pl.Series, str, str], None]

_UNITS_MS = {"milliseconds": 1, "seconds": SECOND_MS, "minutes": MINUTE_MS, "hours": HOUR_MS, "days": DAY_MS}
_COUNTS = {"epoch_ms": (0, 1), "epoch_s": (0, SECOND_MS), "excel": (-25_569 * DAY_MS, DAY_MS)}
_ISO = {
    r"^\d{4}-\d\d-\d\d[T ]\d\d:\d\d:[0-5]\d(\.\d+)?(Z|[+-]\d\d:\d\d)$": "%+",
    r"^\d{4}-\d\d-\d\d \d\d:\d\d:[0-5]\d(\.\d+)?$": "%Y-%m-%d %H:%M:%S%.f",
    r"^\d{4}-\d\d-\d\dT\d\d:\d\d:[0-5]\d(\.\d+)?$": "%Y-%m-%dT%H:%M:%S%.f",
    r"^\d{4}-\d\d-\d\d$": "%Y-%m-%d",
    r"^1\d{12}$": "epoch_ms",
    r"^1[0-8]\d{8}(\.\d+)?$": "epoch_s",
}
_CLOCK = (
    r"(?i)[T\s,]+(?<hour>[01]?[0-9]|2[0-3]):(?<minute>[0-5][0-9])(?::(?<second>[0-5][0-9])(?:[.,](?<fraction>[0-9]+))?)?"
    r"\s*(?:(?<half>[ap])\.?m\.?)?\s*(?<utc>Z|UTC|GMT)?"
    r"(?:(?<sign>[+-])(?<zone_hour>[01]?[0-9]):?(?<zone_minute>[0-5][0-9])?)?$"
)
_WALL, _OFFSET = pl.col("wall_ms"), pl.col("offset_ms")


class TimeReader:
    def __init__(self, table: Table, source: TimeSource) -> None:
        self._table, self._source = table, source
        columns = [cell(column) for column in source.column]
        self.text = pl.lit(source.value) if source.value else pl.concat_str(columns, separator=" ")

    def read(self, text: pl.Series, shifts: list[tuple[pl.Series, Unit]], refuse: Refuse) -> pl.Series:
        """Days and months are added on the wall clock, and shorter units to the moment itself."""
        parts = self._parse(text)
        refuse(
            parts["wall_ms"].is_null(),
            "a date or a time",
            'Mend it, or give its spelling, as in time = { column = "date", format = "%y%m%d" }. '
            'Numbers take the format "epoch_s", "epoch_ms" or "excel".',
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
        return time_ms

    def _parse(self, text: pl.Series) -> pl.DataFrame:
        """The time on the wall clock, and that clock's offset from UTC where the text gives it."""
        table, column = text.to_frame("text"), pl.col("text")
        spelling = self._source.format or next(
            (
                spelling
                for shape, spelling in _ISO.items()
                if text[:1].str.contains(shape).all() and text.str.contains(shape).all()
            ),
            None,
        )
        if spelling is None:
            return self._parse_freely(table)
        if spelling in _COUNTS:
            start_ms, step_ms = _COUNTS[spelling]
            count = column.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
            wall, zoned = (count * step_ms + start_ms).round().cast(pl.Int64, strict=False), spelling != "excel"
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
        offset_ms = whole("zone_hour") * HOUR_MS + whole("zone_minute") * MINUTE_MS
        return table.with_columns(pl.col("text").str.extract_groups(_CLOCK).struct.unnest()).select(
            wall_ms=day_ms + hour * HOUR_MS + whole("minute") * MINUTE_MS + whole("second") * SECOND_MS + fraction_ms,
            offset_ms=pl.when(pl.col("sign") == "-")
            .then(-offset_ms)
            .when(pl.coalesce("sign", "utc").is_not_null())
            .then(offset_ms),
        )

    @cached_property
    def _days(self) -> dict[str, int | None]:
        """Every date of the whole column, in the order of day and month that reads the most of them."""
        rows = self._table.rows.with_columns(date=date_part(self.text))
        # More than any real span of days: such a column holds something else, and is refused at its first row.
        dates = rows.select("date").drop_nulls().unique(maintain_order=True).head(100_000).collect()["date"]
        stated = self._table.settings.date_order
        readings = [{date: read_date(date, order) for date in dates} for order in ([stated] if stated else DATE_ORDERS)]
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
        zoneless = parts["offset_ms"].is_null()
        if not zoneless.any():
            return parts["wall_ms"] - parts["offset_ms"]
        zone, choice = self._table.settings.time_zone, self._table.settings.clock_change
        if zone is None:
            refuse(zoneless, "a time with a zone", 'Set `time_zone`, such as "UTC" or "Europe/Prague", in the mapping.')

        def local(wall_ms: pl.Expr) -> pl.Expr:
            repeated = {None: "null", "earlier": "earliest", "later": "latest"}[choice]
            moment = wall_ms.cast(pl.Datetime("ms")).dt.replace_time_zone(
                zone, ambiguous=pl.lit(repeated), non_existent="null"
            )
            return moment.dt.epoch("ms")

        time_ms = parts.select(pl.coalesce(_WALL - _OFFSET, local(_WALL))).to_series()
        if choice and time_ms.has_nulls():
            time_ms = time_ms.fill_null(
                parts.select(local(_WALL + (HOUR_MS if choice == "later" else -HOUR_MS))).to_series()
            )
        refuse(
            time_ms.is_null(),
            f"a time that the clocks of {zone} showed exactly once",
            'They changed then. Set `clock_change` to "earlier" or "later", or check `time_zone`.',
        )
        return time_ms


def _check_range(time_ms: pl.Series, latest_ms: int, refuse: Refuse) -> None:
    outside = ~time_ms.is_between(EARLIEST_MS, latest_ms)
    refuse(outside, "a time between 1900 and now", "Mend it, or check `format`, `date_order` and `time_zone`.")


def date_part(text: pl.Expr) -> pl.Expr:
    return text.str.replace(_CLOCK, "")
