"""Lists the flow runs that a deletion has yet to remove from Prefect."""

import sqlalchemy as sa
from alembic import op

revision = "0013"
down_revision = "0012"


def upgrade() -> None:
    comment = "Its flow runs in Prefect."
    op.add_column(
        "deletions",
        sa.Column("flow_run_ids", sa.ARRAY(sa.Uuid()), nullable=False, server_default="{}", comment=comment),
    )
