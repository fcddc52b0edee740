"""The plugin's logger, which lies below SGLang's so that it follows SGLang's format and level."""

import logging

logger = logging.getLogger("sglang.kvferry")
