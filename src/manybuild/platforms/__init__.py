"""The operating systems that artifacts target, behind the `TargetPlatform` protocol."""
