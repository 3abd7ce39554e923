"""A table for the features of requests."""

import sqlalchemy as sa
from alembic import op

revision = "additions_2"
down_revision = "additions_1"


def upgrade() -> None:
    op.create_table(
        "promotion_features",
        sa.Column("number", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), primary_key=True),
        sa.Column("model", sa.Text, nullable=False),
        sa.Column("id", sa.Text, nullable=False),
        sa.Column("at", sa.Double, nullable=False),
        sa.Column("digest", sa.Text, nullable=False),
        sa.Column("records", sa.Text, nullable=False),
        sa.Index("promotion_features_id", "id", "model", "digest", unique=True),
        sa.Index("promotion_features_at", "at"),
    )
