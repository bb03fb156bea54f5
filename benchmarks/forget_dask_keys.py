"""Importing this empties Dask's cache of 100,000 task keys every second. While it fills, it looks like a leak."""

import threading
import time

from dask.utils import key_split


def forget():
    while True:
        time.sleep(1)
        key_split.cache_clear()


threading.Thread(target=forget, daemon=True).start()
