"""Apart from its test, so that the processes which import it start quickly."""

import os
import time

from lineal.methods.errors import InputError


def fail_in_second_process(*, die):
    if os.environ["RANK"] == "0":
        time.sleep(600)
    if die:
        os._exit(1)
    raise InputError("the cause")
