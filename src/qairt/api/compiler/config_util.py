"""The HTP configs that scripts for Qualcomm's API import from here."""

from qairt.api.common.backends.htp.config import HtpContextConfig, HtpDeviceConfig, HtpGraphConfig

__all__ = ["HtpContextConfig", "HtpDeviceConfig", "HtpGraphConfig"]
