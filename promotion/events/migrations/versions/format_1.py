"""The first format."""

import uuid

import sqlalchemy as sa
from alembic import op

revision = "1"
down_revision = None

SERIAL = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    identity = op.create_table("promotion_identity", sa.Column("id", sa.Text, primary_key=True))
    op.bulk_insert(identity, [{"id": uuid.uuid4().hex}])
    op.create_table(
        "promotion_requests",
        sa.Column("number", SERIAL, primary_key=True),
        sa.Column("test", sa.Text, nullable=False),
        sa.Column("id", sa.Text, nullable=False),
        sa.Column("at", sa.Double, nullable=False),
        sa.Column("logged", sa.Double, nullable=False),
        sa.Column("unit", sa.Text),
        sa.Column("arm", sa.SmallInteger, nullable=False),
        sa.Column("chances", sa.LargeBinary, nullable=False),
        sa.Column("scores", sa.LargeBinary, nullable=False),
        sa.Column("failed", sa.LargeBinary),
        sa.Column("segments", sa.LargeBinary),
        sa.Index("promotion_requests_id", "id", "test", unique=True),
        sa.Index("promotion_requests_logged", "test", "logged"),
        sa.Index(
            "promotion_requests_unit",
            "test",
            "unit",
            sqlite_where=sa.text("unit IS NOT NULL"),
            postgresql_where=sa.text("unit IS NOT NULL"),
        ),
    )
    op.create_table(
        "promotion_units",
        sa.Column("test", sa.Text, primary_key=True),
        sa.Column("unit", sa.Text, primary_key=True),
        sa.Column("at", sa.Double, nullable=False),
        sa.Column("logged", sa.Double, nullable=False),
        sa.Column("arm", sa.SmallInteger, nullable=False),
        sa.Column("chances", sa.LargeBinary, nullable=False),
        sa.Index("promotion_units_logged", "test", "logged"),
    )
    op.create_table(
        "promotion_feedback",
        sa.Column("number", SERIAL, primary_key=True),
        sa.Column("model", sa.Text, nullable=False),
        sa.Column("id", sa.Text, nullable=False),
        sa.Column("at", sa.Double, nullable=False),
        sa.Column("value", sa.Text, nullable=False),
        sa.Index("promotion_feedback_id", "id"),
        sa.Index("promotion_feedback_at", "at"),
    )
    op.create_table(
        "promotion_alarms",
        sa.Column("test", sa.Text, primary_key=True),
        sa.Column("arm", sa.SmallInteger, primary_key=True),
        sa.Column("reason", sa.Text, nullable=False),
    )
    op.create_table(
        "promotion_checkpoints",
        sa.Column("test", sa.Text, primary_key=True),
        sa.Column("content", sa.Text, nullable=False),
    )
