"""Log lines on stderr, alike from the gateway and its workers."""

import logging


def configure_logging() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)-7s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("briskgate").setLevel(logging.INFO)
