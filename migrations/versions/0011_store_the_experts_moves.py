"""Store the expert's moves"""

import sqlalchemy as sa
from alembic import op

revision = "0011"
down_revision = "0010"


def upgrade() -> None:
    op.add_column(
        "roots",
        sa.Column(
            "expert_moves",
            sa.Text(),
            nullable=True,
            comment="The expert's likeliest moves in UCI notation, if the teacher followed it.",
        ),
    )
