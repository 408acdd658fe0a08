is_intel: bool
supported_isas: list[str]
