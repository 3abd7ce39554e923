"""The event store's tables. Changing one takes a migration.

`test` names one stage of one model's round. `at` is when something happened, and `logged` when
it was written, both in Unix seconds. Arrays are stored as raw 64-bit floats. A column named `arm`
holds a model's number, which is 0 for the baseline.
"""

import sqlalchemy as sa

VERSION_TABLE = "promotion_format"
# A release refuses a format that it does not know. Tables that it can do without therefore have
# revisions of their own, so that routers can be upgraded last.
ADDITIONS_TABLE = "promotion_additions"
SERIAL = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
HAS_UNIT = sa.text("unit IS NOT NULL")

metadata = sa.MetaData()

additions = sa.Table(
    ADDITIONS_TABLE, metadata, sa.Column("version_num", sa.String(32), primary_key=True)
)

identity = sa.Table("promotion_identity", metadata, sa.Column("id", sa.Text, primary_key=True))

requests = sa.Table(
    "promotion_requests",
    metadata,
    sa.Column("number", SERIAL, primary_key=True),
    sa.Column("test", sa.Text, nullable=False),
    sa.Column("id", sa.Text, nullable=False),
    sa.Column("at", sa.Double, nullable=False),
    sa.Column("logged", sa.Double, nullable=False),
    sa.Column("unit", sa.Text),
    sa.Column("arm", sa.SmallInteger, nullable=False),
    sa.Column("chances", sa.LargeBinary, nullable=False),  # (models,)
    sa.Column("scores", sa.LargeBinary, nullable=False),  # (rows, models, outputs); NaN if none
    sa.Column("failed", sa.LargeBinary),  # a byte for each model; null if none failed
    sa.Column("segments", sa.LargeBinary),  # a 16-bit number for each segment column
    sa.Index("promotion_requests_id", "id", "test", unique=True),
    sa.Index("promotion_requests_logged", "test", "logged"),
    sa.Index(
        "promotion_requests_unit", "test", "unit", sqlite_where=HAS_UNIT, postgresql_where=HAS_UNIT
    ),
)

# Requests under a caller's own id that have no row above: the id was taken, or they took no part.
unlogged = sa.Table(
    "promotion_unlogged",
    metadata,
    sa.Column("model", sa.Text, nullable=False),
    sa.Column("test", sa.Text, nullable=False),
    sa.Column("id", sa.Text, nullable=False),
    sa.Column("at", sa.Double, nullable=False),
    sa.Index("promotion_unlogged_id", "id"),
    sa.Index("promotion_unlogged_at", "at"),
)

# The monitor has read what was logged up to `until`, so nothing more may be logged before it.
seals = sa.Table(
    "promotion_seals",
    metadata,
    sa.Column("test", sa.Text, primary_key=True),
    sa.Column("until", sa.Double, nullable=False),
)

# The first writer of a unit fixes its model for every replica.
units = sa.Table(
    "promotion_units",
    metadata,
    sa.Column("test", sa.Text, primary_key=True),
    sa.Column("unit", sa.Text, primary_key=True),
    sa.Column("at", sa.Double, nullable=False),
    sa.Column("logged", sa.Double, nullable=False),
    sa.Column("arm", sa.SmallInteger, nullable=False),
    sa.Column("chances", sa.LargeBinary, nullable=False),
    sa.Index("promotion_units_logged", "test", "logged"),
)

# Append-only, and tied to no request: it may arrive first. The last value in the window counts.
feedback = sa.Table(
    "promotion_feedback",
    metadata,
    sa.Column("number", SERIAL, primary_key=True),
    sa.Column("model", sa.Text, nullable=False),
    sa.Column("id", sa.Text, nullable=False),
    sa.Column("at", sa.Double, nullable=False),
    sa.Column("value", sa.Text, nullable=False),  # JSON
    sa.Index("promotion_feedback_id", "id"),
    sa.Index("promotion_feedback_at", "at"),
)

# What callers sent, under `online.keep_features`, whether or not a round was running. A retry has
# the same id and digest.
features = sa.Table(
    "promotion_features",
    metadata,
    sa.Column("number", SERIAL, primary_key=True),
    sa.Column("model", sa.Text, nullable=False),
    sa.Column("id", sa.Text, nullable=False),
    sa.Column("at", sa.Double, nullable=False),
    sa.Column("digest", sa.Text, nullable=False),
    sa.Column("records", sa.Text, nullable=False),  # JSON: a list with an object for each row
    sa.Index("promotion_features_id", "id", "model", "digest", unique=True),
    sa.Index("promotion_features_at", "at"),
)

# Models that a router pulled by itself.
alarms = sa.Table(
    "promotion_alarms",
    metadata,
    sa.Column("test", sa.Text, primary_key=True),
    sa.Column("arm", sa.SmallInteger, primary_key=True),
    sa.Column("reason", sa.Text, nullable=False),
)

# The evidence added up so far, so that a look reads only what is new.
checkpoints = sa.Table(
    "promotion_checkpoints",
    metadata,
    sa.Column("test", sa.Text, primary_key=True),
    sa.Column("content", sa.Text, nullable=False),
)
