"""Makes a Prefect automation that posts to a webhook when a round fails or is gated.

eval "$(lineal env)"; python examples/notify.py https://hooks.example.com/YOUR-HOOK
"""

import sys
from contextlib import suppress

from prefect.automations import Automation
from prefect.blocks.webhook import Webhook
from prefect.events.actions import CallWebhook
from prefect.events.schemas.automations import EventTrigger

NAME = "lineal-notify"
MESSAGE = """{% set about = event.payload -%}
{% set round = "" if about.round is none else " round " ~ about.round -%}
{% set text = event.event ~ ": " ~ about.experiment ~ round ~ ". " ~ about.cause -%}
{"text": {{ text | tojson }}}"""


def notify(address: str) -> None:
    """Prefect keeps the address in a block, as a secret. Another call replaces the automation."""
    headers = {"Content-Type": "application/json"}
    block_id = Webhook(url=address, headers=headers).save(NAME, overwrite=True)
    with suppress(ValueError):  # There is none yet.
        Automation.read(name=NAME).delete()
    trigger = EventTrigger(
        expect={"lineal.round.failed", "lineal.round.gated"},
        match={"prefect.resource.id": "lineal.experiment.*"},
        for_each={"prefect.resource.id"},
    )
    action = CallWebhook(block_document_id=block_id, payload=MESSAGE)
    Automation(name=NAME, trigger=trigger, actions=[action]).create()


if __name__ == "__main__":
    notify(sys.argv[1])
