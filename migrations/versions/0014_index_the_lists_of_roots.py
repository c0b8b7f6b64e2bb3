"""Index the lists of roots"""

import sqlalchemy as sa
from alembic import op

revision = "0014"
down_revision = "0013"


def upgrade() -> None:
    op.drop_index("roots_round_id_outcome_id_idx", table_name="roots")
    op.create_index(
        "roots_listing_idx",
        "roots",
        ["round_id", "outcome", "id"],
        postgresql_include=["sample_id", "depth", "cp", "mate"],
    )
    op.create_index(
        "samples_round_id_purpose_source_id_idx",
        "samples",
        ["round_id", "purpose", "source_id"],
        postgresql_include=["id"],
    )
    op.create_index(
        "samples_address_end_idx",
        "samples",
        [sa.literal_column("split_part(record_id, '/', -1)")],
        postgresql_using="hash",
        postgresql_where=sa.text("record_id LIKE 'http%'"),
    )
