"""`qairt doctor --self-test`: small models that try each part of an NPU."""
