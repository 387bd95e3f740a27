"""Log messages by topic, through the loggers `framejit.<topic>`."""

from __future__ import annotations

import logging
from collections.abc import Callable

from framejit.support import settings


def log(topic: str, message: Callable[[], object]) -> None:
    """Log `message()` if `FRAMEJIT_LOG` names the topic, or the topic's logger is set to DEBUG."""
    logger = logging.getLogger(f"framejit.{topic}")
    if topic in settings.log_topics():
        logger.warning("[framejit %s] %s", topic, message())
    elif logger.level == logging.DEBUG:
        logger.debug("%s", message())
