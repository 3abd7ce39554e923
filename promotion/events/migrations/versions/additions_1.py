"""Tables that tell which ids were used twice, and how far the monitor has read."""

import sqlalchemy as sa
from alembic import op

revision = "additions_1"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "promotion_unlogged",
        sa.Column("model", sa.Text, nullable=False),
        sa.Column("test", sa.Text, nullable=False),
        sa.Column("id", sa.Text, nullable=False),
        sa.Column("at", sa.Double, nullable=False),
        sa.Index("promotion_unlogged_id", "id"),
        sa.Index("promotion_unlogged_at", "at"),
    )
    op.create_table(
        "promotion_seals",
        sa.Column("test", sa.Text, primary_key=True),
        sa.Column("until", sa.Double, nullable=False),
    )
