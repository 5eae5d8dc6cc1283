"""Importing TensorFlow: late, quietly, and so that it never claims an accelerator."""

import os
from functools import cache
from typing import Any


@cache
def tensorflow() -> Any:
    if os.environ.get("TF_CPP_MIN_LOG_LEVEL", "1") == "1":  # unset, or set by importing JAX
        os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # its notice ignores the log level
    os.environ.setdefault("NO_GCE_CHECK", "true")  # or it may look for Google's metadata server
    import tensorflow as tf

    for kind in ("GPU", "TPU"):
        if tf.config.get_visible_devices(kind):
            tf.config.set_visible_devices([], kind)
    return tf
