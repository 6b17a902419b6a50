"""The backends' configs, at the path that earlier releases of Qualcomm's API have."""
